"""GPU kernels on software renderers: their bits, their shares, and what happens when a device fails."""

import os
import resource
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import bankml
from bankml import BankmlError, gpu
from bankml.cli import main
from bankml.gguf import format_named
from bankml.gpu import link, rungs, shaders, sharing
from bankml.matmul.conformance_cases import random_blocks
from bankml.reference import ggml
from support.gpu import renderer, restarted

FORMATS = "Q1_0", "Q2_0"
BOTH = pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])


def case(format, rows, cols, tokens=1, seed=0):
    layout, rng = format_named(format), np.random.default_rng(seed)
    blocks = random_blocks(layout, rows, cols // layout.block_weights, rng)
    return blocks, rng.standard_normal((tokens, cols), np.float32)


def layer(blocks, format, device, share=1, rung="exact"):
    return bankml.Linear(blocks, format, gpu.kernel(format, rung, share=share, device=device))


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rung", rungs.RUNGS)
def test_every_rung_passes_the_check_that_users_kernels_get(fused, format, rung):
    for share in 1, None:
        result = bankml.check(gpu.kernel(format, rung, share=share, device=renderer(fused)))
        assert result.passed, result
        assert (result.exact_rows == result.compared_rows > 0) == (rung == "exact")


@BOTH
@pytest.mark.parametrize("format", FORMATS)
def test_exact_has_ggmls_bits_at_any_share_and_shape(fused, format):
    rng = np.random.default_rng(1)
    for seed in range(12):
        rows, cols, tokens = rng.integers(1, 300), 128 * rng.integers(1, 20), rng.choice([1, 2, 40])
        blocks, x = case(format, int(rows), int(cols), tokens, seed)
        x *= np.float32(10) ** rng.integers(-6, 4)
        shared = layer(blocks, format, renderer(fused), rng.random())
        assert shared.gpu_share > 0
        assert shared(x).tobytes() == ggml.mul_mat(blocks, format, x).tobytes()


def test_the_computed_fma_is_needed_and_a_device_that_lacks_it_is_refused(monkeypatch, capsys):
    source = shaders.matvec_source
    with restarted(renderer(fused=False)) as device:
        monkeypatch.setattr(shaders, "matvec_source", lambda format, exact, _: source(format, exact, True))
        blocks, x = case("Q2_0", 64, 512)
        with pytest.raises(
            BankmlError, match=r"fails conformance for the exact Q2_0 .* differ from the CPU's"
        ):
            layer(blocks, "Q2_0", device)
        assert layer(blocks, "Q2_0", device, rung="fast")(x).shape == (1, 64)
        assert main(["gpu"]) == 4
        assert "fails conformance" in capsys.readouterr().out


def test_a_fast_shader_that_is_wrong_is_refused(monkeypatch):
    source = shaders.matvec_source
    with restarted(renderer()) as device:
        monkeypatch.setattr(shaders, "matvec_source", lambda *a: source(*a).replace("even + odd", "even"))
        with pytest.raises(BankmlError, match="outputs are wrong"):
            layer(case("Q1_0", 8, 128)[0], "Q1_0", device, rung="fast")


@pytest.mark.slow
def test_a_matrix_beyond_the_binding_limit_is_cut():
    device, (tile, x) = renderer(), case("Q2_0", 1000, 4096)
    blocks = np.tile(tile, (152, 1))  # Bonsai-8B's output matrix
    assert blocks.nbytes > device._connection().binding_bytes
    assert layer(blocks, "Q2_0", device)(x).tobytes() == np.tile(ggml.mul_mat(tile, "Q2_0", x), 152).tobytes()


def test_parts_follow_a_small_binding_limit(monkeypatch):
    device, (blocks, x) = renderer(), case("Q1_0", 333, 1024, tokens=3)
    layer(blocks, "Q1_0", device)  # its conformance cases need more
    monkeypatch.setattr(device._connection(), "binding_bytes", 10_000)
    cut = layer(blocks, "Q1_0", device)
    assert cut.offload.matrix.parts == 6
    assert cut(x).tobytes() == ggml.mul_mat(blocks, "Q1_0", x).tobytes()
    with pytest.raises(BankmlError, match="too many for a GPU"):
        layer(case("Q1_0", 8, 4096)[0], "Q1_0", device)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["crash", "hang"])
def test_a_lost_device_gives_an_error_and_the_session_goes_on(how, monkeypatch):
    on_cpu, device = bankml.load("synthetic:tiny-qwen3:Q1_0", "exact"), renderer()
    shared = on_cpu.with_kernels(q1_0=gpu.kernel("Q1_0", "exact", share=0.3, device=device))
    ours, expected = shared.session(), on_cpu.session()
    assert ours.feed([1, 2, 3]).tobytes() == expected.feed([1, 2, 3]).tobytes()
    os.kill(device._connection().link.process.pid, how)
    with monkeypatch.context() as patch, pytest.raises(BankmlError, match=r"was lost: .* Call again"):  # noqa: PT012
        patch.setattr(link, "ANSWER_SECONDS", 0.5)
        ours.feed([4])
    assert ours.feed([4]).tobytes() == expected.feed([4]).tobytes()


@pytest.mark.slow
def test_a_device_out_of_memory_gives_an_error_and_keeps_what_it_has():
    with restarted(renderer(fused=False)) as device:
        (blocks, x), worker = case("Q1_0", 64, 4096), device._connection().link.process
        small = layer(blocks, "Q1_0", device)
        before, limit = small(x), psutil.Process(worker.pid).memory_info().vms + (256 << 20)
        resource.prlimit(worker.pid, resource.RLIMIT_AS, (limit, limit))
        with pytest.raises(BankmlError, match="out of memory"):
            layer(np.tile(blocks, (20_000, 1)), "Q1_0", device)
        assert small(x).tobytes() == before.tobytes()
        assert layer(np.tile(blocks, (100, 1)), "Q1_0", device)(x).tobytes() == before.tobytes() * 100


@pytest.mark.parametrize(
    ("cpu", "on_gpu", "launch", "best"),
    [(1, 1, 0, 0.5), (1, 3, 0, 0.25), (1, 0.01, 0, 1), (1, 20, 0, 0), (1, 0.1, 1, 0), (1, 1, 0.25, 0.375)],
)
def test_the_share_is_where_both_sides_finish_together(cpu, on_gpu, launch, best):
    def timer_for(share):
        return lambda: max((1 - share) * cpu, share and launch + share * on_gpu)

    assert sharing.best_share(timer_for) == best


def test_noise_alone_wins_no_share():
    rng = np.random.default_rng(0)
    assert sum(sharing.best_share(lambda _: lambda: rng.lognormal(0, 0.05)) > 0 for _ in range(300)) <= 1


def test_a_measured_share_is_taken_once_a_shape_and_leaves_prompts_to_the_cpu(monkeypatch):
    asked = []
    monkeypatch.setattr(rungs, "best_share", lambda timer_for: asked.append(timer_for(0.5)()) or 0.5)
    device, (blocks, x) = renderer(), case("Q2_0", 192, 384, tokens=3)
    layers = [layer(blocks, "Q2_0", device, None) for _ in range(3)]
    assert len(asked) == 1
    assert layers[0].gpu_share == 0.5
    assert layers[0](x[:1]).tobytes() == ggml.mul_mat(blocks, "Q2_0", x[:1]).tobytes()
    monkeypatch.delattr(type(layers[0].offload), "calls")
    assert layers[0](x).tobytes() == ggml.mul_mat(blocks, "Q2_0", x).tobytes()


def test_a_software_renderer_is_used_only_by_name(monkeypatch):
    device, (blocks, _) = renderer(), case("Q1_0", 8, 128)
    monkeypatch.setenv("BANKML_GPU", str(device.index))
    for name in "gpu_fast", "split_exact", "split_fast_30":
        with pytest.raises(BankmlError, match="only a software renderer"):
            bankml.Linear(blocks, "Q1_0", name)
    assert bankml.Linear(blocks, "Q1_0", "Split_Exact_30_Software").kernel.device is device
    assert bankml.Linear(blocks, "Q1_0").offload is None
    added = bankml.ladder("Q1_0", gpu=True)[len(bankml.ladder("Q1_0")) :]
    assert [rung.name for rung in added] == [
        f"{f}_{r}_software" for f in ("gpu", "split") for r in rungs.RUNGS
    ]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (["Q4_0"], {}, "no GPU kernel"),
        (["Q1_0", "reference"], {}, "'fast' or 'exact'"),
        *((["Q1_0"], {"share": share}, "share must be") for share in (30, -0.1, np.nan, True, "half")),
        (["Q1_0"], {"device": 0}, "device must be"),
    ],
)
def test_bad_arguments_are_named(arguments, options, cause):
    with pytest.raises(BankmlError, match=cause):
        gpu.kernel(*arguments, **options)


def test_the_command_lists_each_device(capsys):
    renderer(), renderer(fused=False)
    assert main(["gpu"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("software renderer", "fma is fused", "fma is not fused"))
    assert printed.count("passes conformance") == 4 * len(gpu.devices())


def test_without_the_extra_the_error_says_how_to_get_it():
    script = (
        "import sys; sys.modules['wgpu'] = None; import bankml, bankml.cli;"
        "assert bankml.ladder('Q1_0', gpu=True) == bankml.ladder('Q1_0'); bankml.cli.main(['gpu'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert '"bankml[gpu]"' in done.stderr
