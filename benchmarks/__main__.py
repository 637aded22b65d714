"""Times policyhead, the bare matmuls and the installed peers; writes tables and plots."""

import argparse
import dataclasses
import functools
import gc
import json
import platform
from pathlib import Path

import torch

from benchmarks import (
    aggregate,
    attention,
    compat,
    distill,
    head,
    logits,
    peers,
    report,
    rollout_file,
    sampling,
    step,
    timing,
    trainer,
    update,
)
from benchmarks.inputs import Shape
from policyhead._train.errors import TrainError

_head = functools.partial(functools.partial, head.contest)


def _thinned(title: str, shape: Shape) -> functools.partial[timing.Contest]:
    return _head(f"Tolerance, {title}", shape, tolerances=(0.003, 0.004, 0.005))


GPU_CASES = {
    **trainer.CASES,
    "dense-896": _head("Dense", Shape(896)),
    "dense-2048": _head("Dense", Shape(2048)),
    "dense-4096": _head("Dense", Shape(4096)),
    "long": _head("Dense", Shape(4096, sequences=32)),
    "rollout": _head("Rollout", Shape(4096, rollout=True)),
    "frozen": _head("Frozen head", Shape(4096), mode="frozen"),
    "score-896": _head("No gradient", Shape(896), mode="score"),
    "score-4096": _head("No gradient", Shape(4096), mode="score"),
    "small-workspace": _head("Workspace of 512 MiB", Shape(4096), workspace_bytes=512 << 20),
    "trl-memory-2048": _head("Workspace of 1.5 GiB", Shape(2048), workspace_bytes=1536 << 20),
    "trl-memory-4096": _head("Workspace of 2.75 GiB", Shape(4096), workspace_bytes=2816 << 20),
    "frozen-2048": _head("Frozen head", Shape(2048), mode="frozen"),
    "lora": _head("LoRA of rank 16 on the head", Shape(4096), mode="lora"),
    "gspo": _head("GSPO, KL and entropy bonus", Shape(4096, gspo=True)),
    "short": _head("Dense", Shape(4096, length=128)),
    "vocab-50k": _head("Dense", Shape(4096, vocab=50_257)),
    "vocab-262k": _head("Dense", Shape(4096, vocab=262_144)),
    "softcap": _head("Soft cap", Shape(4096, softcap=30.0)),
    "support": _head("Support of 64", Shape(4096, top_k=64), entropy=False),
    "support-entropy": _head("Support of 64, with entropy", Shape(4096, top_k=64)),
    "tolerance": _thinned("real skew", Shape(4096, logits="skewed")),
    "tolerance-real": _thinned("SmolLM2", Shape(2048, vocab=49_152, logits="real")),
    "tolerance-flat": _thinned("no skew", Shape(4096)),
    "logits": functools.partial(logits.contest, Shape(4096)),
    "aggregate": aggregate.contest,
    **attention.CASES,
    **distill.CASES,
    **compat.CASES,
    **step.CASES,
    **update.CASES,
    **sampling.CASES,
}
CPU_CASES = {
    "small": _head("Dense", Shape(576, length=128, vocab=49_152, dtype=torch.float32)),
}


def _own_cases(
    options: argparse.Namespace, device: torch.device
) -> dict[str, functools.partial[timing.Contest]]:
    """A case for each file. All are read first, so that a bad line costs no time on a GPU."""
    model = update.MODELS[options.shape or ("1.7b" if device.type == "cuda" else "tiny")]
    if options.vocab is not None:
        model = model._replace(shape=dataclasses.replace(model.shape, vocab=options.vocab))
    cases = {}
    for path in options.rollouts:
        if (name := f"update-{path.name}") in cases or name in update.CASES:
            raise TrainError(f"two cases would be named {path.name}; rename {path}")
        samples = rollout_file.read(path, model.shape.vocab)
        print(f"{path.name}: {rollout_file.describe(samples)}", flush=True)
        cases[name] = functools.partial(update.contest_on, path.name, samples, model)
    return cases


def main(arguments: list[str] | None = None) -> None:
    cases = GPU_CASES | CPU_CASES
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases)}; default: all that suit")
    parser.add_argument("--only", help="comma-separated starts of contenders' names")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls in a turn")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="a folder")
    parser.add_argument(
        "--rollouts",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="time the update on this JSON Lines file, whose lines have prompt_ids, "
        "completion_ids, and either an advantage or a group and a reward; may be repeated",
    )
    parser.add_argument(
        "--shape",
        choices=update.MODELS,
        help="of the random Qwen3 for --rollouts (default: 1.7b on a GPU, and else tiny)",
    )
    parser.add_argument("--vocab", type=int, help="that model's vocabulary (default: 151936)")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.cases if name not in cases]:
        parser.error(f"unknown case {unknown[0]}; choose from {', '.join(cases)}")
    if min(options.rounds, options.repeats) < 1:
        parser.error("--rounds and --repeats must be at least 1")
    if not options.rollouts and (options.shape or options.vocab is not None):
        parser.error("--shape and --vocab apply only to --rollouts")
    if options.vocab is not None and options.vocab < 1:
        parser.error("--vocab must be at least 1")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        own = _own_cases(options, device)
    except TrainError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    cases |= own
    machine = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        machine = torch.cuda.get_device_name()
    setting = f"{machine}; {', '.join(map(' '.join, peers.versions().items()))}"
    print(setting, flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    results, updates = {}, {}
    names = [*options.cases, *own] or (GPU_CASES if device.type == "cuda" else CPU_CASES)
    # The other cases put stand-ins in place of TRL's trainers, unless those have been imported.
    for name in sorted(names, key=lambda name: name not in trainer.CASES):
        contest = cases[name](device)
        if options.only and contest.contenders:
            starts = (next(iter(contest.contenders)), *options.only.split(","))
            contest.contenders = {
                k: v for k, v in contest.contenders.items() if k.startswith(starts)
            }
        title = contest.title
        results[title] = timing.measure(contest, device, options.rounds, options.repeats)
        if name in update.CASES:
            updates[name.removeprefix("update-")] = report.speed_ups(results[title])
        del contest
        gc.collect()  # a case's tensors may be held by cycles
        torch.cuda.empty_cache()
        print(f"\n{report.table(title, results[title])}", flush=True)
        # Written after every case, so that an interrupted run loses only one.
        tables = [report.table(*case) for case in results.items()]
        (options.out / "results.md").write_text("\n\n".join([setting, *tables]) + "\n", "utf-8")
        raw = json.dumps({"setting": setting, "cases": results}, default=dataclasses.asdict)
        (options.out / "results.json").write_text(raw, "utf-8")
    report.plot(results, setting, options.out / "results.png")
    print(f"\nWrote results.md, results.json and results.png in {options.out}")
    if updates:
        report.plot_updates(updates, setting, options.out / "update.png")
        print("Wrote update.png there too")
    if steps := [r for case in results.values() for r in case if r.sampling is not None]:
        report.plot_steps(steps, setting, options.out / "step.png")
        print("Wrote step.png there too")


if __name__ == "__main__":
    main()
