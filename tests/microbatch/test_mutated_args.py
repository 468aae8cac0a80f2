"""Arguments that a model gets empty and fills, as it does a key-value cache."""

import types
import weakref

import pytest
import torch
from torch import nn

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.testing import inject
from tests.microbatch.test_budgets import peak
from tests.training import seed

WHOLE = "with the model in"


def split_within(share, run):
    """The action that was reported."""
    expected, needed = peak(run)
    with (
        inject("out_of_memory", max_bytes=int(share * needed)) as fault,
        safe_cudnn(exact_only=True, host_memory=0) as guard,
    ):
        results = run(), run()
    assert fault.fired and [each.remedy for each in guard.incidents] == ["split_batch"]
    torch.testing.assert_close(results, (expected, expected), rtol=1e-4, atol=1e-5)
    return guard.incidents[0].action


class Filling(nn.Module):
    def __init__(self, returns=True):
        super().__init__()
        self.wide = nn.Sequential(nn.Linear(4, 2048), nn.Tanh(), nn.Linear(2048, 4))
        self.returns, self.own = returns, None

    def forward(self, x, cache):
        cache.scale = cache.scale.double()  # as a cache moves its constants to the GPU
        cache.keys.append(self.wide(x))
        cache.calls += 1
        output = x + (self.own or cache).keys[-1] if (self.own or cache).keys else x
        return (output, cache) if self.returns else (output, None)


def new_cache():
    return types.SimpleNamespace(keys=[], calls=0, scale=torch.ones(()))


@pytest.mark.parametrize("training", [False, True])
def test_the_callers_own_objects_are_filled(training):
    model, x = Filling(), torch.randn(64, 4)

    def run():
        model.zero_grad()
        keys = (cache := new_cache()).keys
        with torch.set_grad_enabled(training), safe_cudnn(remedies=["split_batch"]):
            output, returned = model(x, cache)
            if training:
                (output.sum() + keys[0].square().sum()).backward()
        assert returned is cache and cache.keys is keys and cache.calls == 1
        return output, keys, [weight.grad for weight in model.parameters()]

    assert WHOLE in split_within(0.5, run)


@pytest.mark.parametrize("kind", ["not returned", "not empty", "also an attribute"])
def test_otherwise_only_its_children_are_split(kind):
    model, x = Filling(returns=kind != "not returned").requires_grad_(False), torch.randn(64, 4)

    def run():
        cache = new_cache()
        cache.keys += [x] * (kind == "not empty")
        model.own = cache if kind == "also an attribute" else None
        return model(x, cache)[0], cache.keys, cache.calls

    assert "runs whole" in split_within(0.5, run)


def language_model(name, layers=2):
    transformers = pytest.importorskip("transformers")
    seed()
    if name == "t5":
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 512, "num_layers": layers, "num_heads": 2}
        config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"hidden_size": 16, "intermediate_size": 512, "num_hidden_layers": layers, "num_attention_heads": 2}
    more = {"sliding_window": 16} if name == "mistral" else {}
    config = transformers.AutoConfig.for_model(name, vocab_size=32, num_key_value_heads=1, **sizes, **more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generate(model, ids, **options):
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
    output = model.generate(ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **options)
    return output.sequences, output.logits


@pytest.mark.parametrize(
    ("name", "layers", "options"),
    [("llama", 2, {}), ("llama", 8, {}), ("llama", 3, {"num_beams": 2}), ("mistral", 2, {})],
    ids=["llama", "as many layers as rows", "beams", "a sliding window"],
)
def test_generate_reads_its_prompts_in_micro_batches(name, layers, options):
    model, ids = language_model(name, layers), torch.randint(3, 32, (8, 48))
    assert WHOLE in split_within(0.5, lambda: generate(model, ids, **options))


def test_an_encoder_and_a_decoder():
    model, ids = language_model("t5"), torch.randint(3, 32, (8, 48))
    split_within(0.6, lambda: generate(model, ids))


def test_a_step_does_not_hold_the_cache_of_an_earlier_generate():
    model, ids = language_model("llama"), torch.randint(3, 32, (2, 8))

    @cudnn_guard
    def step():
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "pad_token_id": 0, "return_dict_in_generate": True}
        return weakref.ref(model.generate(ids, **options).past_key_values.layers[0].keys)()

    assert step() is None and step() is None
