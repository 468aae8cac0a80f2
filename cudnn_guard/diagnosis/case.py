"""The input of the rules."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from cudnn_guard.diagnosis import versions
from cudnn_guard.diagnosis.facts import Environment, Facts, Gpu
from cudnn_guard.diagnosis.reporter import Action, Reporter
from cudnn_guard.diagnosis.symptoms import Symptom, find_phrase, find_symptom
from cudnn_guard.diagnosis.tables.builds import cuda_range, requirements
from cudnn_guard.diagnosis.tables.gpus import Capability, capability_of
from cudnn_guard.diagnosis.tables.shortages import SHORTAGES, Shortage
from cudnn_guard.diagnosis.text import pattern, searchable
from cudnn_guard.diagnosis.versions import Version

_CUDA_ERROR_PREFIX = (
    r"cuda (?:runtime error ?\(\d+\) ?:|driver error:|failure \d+:?|failed with error|error ?\(\d+\)[,:])"
    r"|== cudasuccess \(\d+ vs\. 0\)|\berror=\d+ :|triton error \[cuda\]:"
)
_TORCHS_WORDING = (
    "cudnn error: ", "cuda error: ", "cuda out of memory", "cudnn frontend error", "runtimeerror: cudnn",
    "cufft error: ", "nvrtc: error: invalid value",
)  # fmt: skip
_LAST_FRAMES = r'(?:file "(?:(?!file ").){1,400}){1,3}?out of memory'
_FATAL = ("assertion", "illegal_access", "launch_failure", "crash", "hang", "outage", "cuda_start", "cuda_unknown")
_GUARDS_ACTIONS: dict[Action | None, str] = {
    Action.SMALLER_BATCH: "split_batch",
    Action.DISABLE_CUDNN: "disable_cudnn",
    Action.RELEASE_MEMORY: "release_memory",
}


@dataclass(frozen=True)
class Case:
    """One error's text and its facts, with the values that several rules derive from them."""

    text: str  # normalised
    facts: Facts
    reporter: Reporter = field(default_factory=Reporter)

    def has(self, *phrases: str) -> bool:
        return any(phrase in self.text for phrase in phrases)

    def matches(self, expression: str) -> bool:
        return pattern(expression).search(self.text) is not None

    @property
    def environment(self) -> Environment:
        return self.facts.environment

    @property
    def live(self) -> bool:
        """Whether the facts were measured in the failing process, not read from a text."""
        return self.facts.device_healthy is not None or self.facts.form is not None

    @property
    def edits_code(self) -> bool:
        """Whether the person can be asked to change the program. Whoever has put the guard into it can."""
        return self.facts.form != "run" if self.live else self.reporter.writes_code

    def guard_allows(self, remedy: str) -> bool:
        """Whether a guard saw the failure, and was allowed this remedy."""
        return self.facts.form is not None and (self.facts.remedies is None or remedy in self.facts.remedies)

    def has_failed(self, action: Action | None) -> bool:
        """Whether the reporter, or the guard, has tried this in vain. A batch of 1 cannot be made smaller."""
        by_guard = _GUARDS_ACTIONS.get(action) in self.facts.not_cured_by
        if (
            action is Action.SMALLER_BATCH
            and not self.live
            and self.matches(r"batch[ _-]?size\W{1,4}(?:of |to |is )?1\b(?![.,]\d)")
        ):
            return action not in self.reporter.helped
        return action in self.reporter.failed or (by_guard and self.live)

    @property
    def is_fatal(self) -> bool:
        """Whether the error ends the process or its use of the GPU, so that no retry can get past it."""
        return self.facts.device_healthy is False or self.family in _FATAL or bool(find_phrase(self.message, _FATAL))

    @property
    def python(self) -> Version | None:
        return versions.parse(self.environment.python)

    @cached_property
    def message(self) -> str:
        """The text to look for an error's phrases in, with every framework's prefix for a CUDA error made one."""
        return searchable(pattern(_CUDA_ERROR_PREFIX).sub("cuda error:", self.text).replace("error: '", "error: "))

    @cached_property
    def symptom(self) -> Symptom | None:
        return find_symptom(self.text, self.message)

    @property
    def family(self) -> str | None:
        return self.symptom.family if self.symptom else None

    @property
    def kind(self) -> str | None:
        if self.facts.operation.kind:
            return self.facts.operation.kind
        if self.family in ("attention_plan", "attention_run"):
            return "attention"
        return "convolution" if self.family in ("engine", "algorithm", "tf_algorithm") else None

    @property
    def is_packed_attention(self) -> bool:
        """Whether the guard saw a call of `varlen_attn`'s kernel, whose first dimension counts tokens."""
        shapes = self.facts.operation.shapes
        return self.live and self.kind == "attention" and bool(shapes) and len(shapes[0]) == 3

    @property
    def framework(self) -> str:
        return self.environment.framework or "pytorch"

    @property
    def is_torch(self) -> bool:
        """Whether the text shows that the program uses torch. `framework` only assumes it."""
        if self.environment.framework:
            return self.environment.framework == "pytorch"
        is_python = self.has(".py") and self.has("cudnn_status")  # the other frameworks name themselves
        return self.has(*_TORCHS_WORDING) or self.family in ("engine", "algorithm") or is_python

    @property
    def torch(self) -> Version | None:
        return versions.parse(self.environment.framework_version) if self.framework == "pytorch" else None

    @property
    def cuda(self) -> Version | None:
        return versions.parse(self.environment.cuda_build)

    @property
    def cuda_bounds(self) -> tuple[Version, Version] | None:
        """The oldest and the newest CUDA that the framework can have been built with."""
        if self.cuda:
            return self.cuda, self.cuda
        published = cuda_range(self.framework, versions.parse(self.environment.framework_version))
        toolkit = versions.parse(self.environment.cuda_toolkit) if self.framework != "pytorch" else None
        return published or (toolkit and (toolkit, toolkit)) or None

    @property
    def requirements(self) -> tuple[Version, Version] | None:
        """The CUDA and the cuDNN that the framework expects on the machine, if it does not bring its own."""
        return requirements(self.framework, versions.parse(self.environment.framework_version))

    @property
    def cudnn(self) -> Version | None:
        return versions.parse_cudnn(self.environment.cudnn_loaded or self.environment.cudnn_built)

    @property
    def driver(self) -> Version | None:
        return versions.parse(self.environment.driver)

    @property
    def windows(self) -> bool:
        return (self.environment.os or "").lower().startswith("windows")

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPU that failed or, if that is not known, those that can have."""
        gpus, device = self.environment.gpus, self.facts.operation.device
        visible = tuple(gpu for gpu in gpus if gpu.index is not None)
        return tuple(gpu for gpu in visible if gpu.index == device) or visible or gpus

    @cached_property
    def cards(self) -> dict[Capability, str]:
        """Each compute capability among `gpus`, with words that name the card."""
        cards: dict[Capability, str] = {}
        for gpu in self.gpus:
            if capability := gpu.capability or capability_of(gpu.name or ""):
                cards.setdefault(capability, f"{gpu.name or 'GPU'} (compute capability {versions.dotted(capability)})")
        return cards

    @property
    def is_one_sample(self) -> bool:
        """Whether the failing call's batch is 1. An RNN's first dimension may be time."""
        shapes = self.facts.operation.shapes
        return bool(shapes) and self.kind != "rnn" and shapes[0][:1] == (1,)

    @property
    def weights_do_not_fit(self) -> bool:
        """Whether it fails as a model is moved or loaded."""
        return self.matches(
            r"in (?:(?:module\.)?_apply|module\.to|_load_state_dict_into\w+"
            r"|set_module_tensor_to_device|caching_allocator_warmup)\b"
            r"|\bin from_pretrained\b|\b(?:when|while) loading (?:the |a )?(?:\S+ )?(?:model|checkpoint|weights)\b"
        )

    @cached_property
    def shortages(self) -> list[Shortage]:
        """The ways of running out of memory that a report points to, but for those whose fix has failed."""
        frames = pattern(_LAST_FRAMES).search(self.text)
        last_frames = frames[0] if frames else self.text
        return [
            row
            for row in (() if self.live else SHORTAGES)
            if pattern(row.pattern).search(last_frames if row.is_last_frame else self.text)
            if self.matches(row.context) and not self.has_failed(row.action)
        ]

    def is_set(self, variable: str) -> bool:
        return self.environment.variables.get(variable, "") not in ("", "0")
