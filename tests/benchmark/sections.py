"""What there is to measure."""

from loguru import logger

from tests.benchmark import checks, degraded, endurance, healthy, memory, programs, rivals

SECTIONS = {
    "cpu": healthy.on_the_cpu,
    "python-bound": healthy.python_bound,
    "generate": healthy.generate,
    "gpu-bound": healthy.gpu_bound,
    "compiled": healthy.gpu_bound_compiled,
    "rescue": healthy.rescue,
    "first-check": checks.first_step,
    "changing-shapes": checks.changing_shapes,
    "check-options": checks.options,
    "one-layer": degraded.one_layer,
    "every-layer": degraded.every_layer,
    "long-sequences": degraded.long_sequences,
    "size-limits": degraded.size_limits,
    "slices": degraded.slices,
    "memory": memory.half_the_memory,
    "memory-bfloat16": memory.half_the_memory,
    "memory-by-hand": memory.written_by_hand,
    "programs": programs.whole_programs,
    "recovery-time": degraded.recovery_time,
    "endurance": endurance.endurance,
    "server": endurance.server,
    "rivals": rivals.one_fault,
}
WITHOUT_A_GPU = ["cpu", "generate", "endurance", "server"]


def jobs(section, budget):
    if section == "programs":  # it starts its own processes, and ends with their mean
        return [()]
    if section == "memory-by-hand":
        return [(name,) for name in memory.JOBS]
    if section == "memory-bfloat16":
        return [(name, "block", True) for name in memory.JOBS]
    if section == "memory":
        both = [(name, form, False) for name in memory.JOBS for form in ("decorator", "block")]
        return [*both, ("Llama generate, batch 96", "merge=", False)]
    if section != "rivals":
        return [(budget,)]
    # A tool that loads cuDNN's kernels, or pins host memory, would help those that come after it.
    alone = {"The cache holds the whole card", "A memory cap"}
    groups = {
        name: [[tool] for tool in rivals.TOOLS] if name in alone else [list(rivals.TOOLS)] for name in rivals.TASKS
    }
    return [(name, tools) for name, each in groups.items() for tools in each]


def measure(section, *arguments):
    logger.remove()
    rows = []
    for name, figures in SECTIONS[section](*arguments):
        shown = (
            f"{key} {value if isinstance(value, (str, int)) else f'{value:.4g}'}" for key, value in figures.items()
        )
        print(f"{name}: {', '.join(shown)}", flush=True)
        rows.append((name, figures))
    return rows
