"""The manual's and the docstrings' samples run, its links lead somewhere, and its table of support is true."""

import doctest
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jax_cudnn as jc
from jax_cudnn import linen, nnx
from support.stand_in import quick_compiles

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
DOCUMENTED = [getattr(module, name) for module in (jc, nnx, linen) for name in module.__all__]


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_samples(standard_promotion, page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    if "import torch" in code:
        pytest.importorskip("torch")
    with jax.numpy_rank_promotion("allow"):
        exec(compile(code, page, "exec"), {"__name__": "sample"})


@pytest.mark.parametrize("item", [item for item in DOCUMENTED if ">>>" in item.__doc__], ids=lambda item: item.__name__)
def test_docstring_examples(item):
    test = doctest.DocTestParser().get_doctest(item.__doc__, {"jax": jax, "jnp": jnp, "jc": jc}, item.__name__, None, 0)
    assert not doctest.DocTestRunner().run(test).failed


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (target, anchor)


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    monkeypatch.syspath_prepend(ROOT / "examples")
    # An example may set a mesh, and runs long enough to be worth optimizing.
    with jax.set_mesh(None), jax.numpy_rank_promotion("allow"), quick_compiles(False):
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_stream_example(monkeypatch, capsys):
    run_example(monkeypatch, "stream.py")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-2


def test_the_contrast_example(monkeypatch, tmp_path):
    run_example(monkeypatch, "contrast.py", "--output", tmp_path / "picture.png")
    halves = np.split(np.asarray(Image.open(tmp_path / "picture.png"), float), 2, axis=1)
    before, after = (half.mean((1, 2)).std() for half in halves)  # How the lighting varies from sky to ground.
    assert after < before / 10


def test_the_handwriting_example(standard_promotion, monkeypatch, tmp_path, capsys):
    run_example(monkeypatch, "read_digits.py", "--steps", 400, "--output", tmp_path / "picture.png")
    greedy, beam = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert greedy < 8 and beam < 8
    with Image.open(tmp_path / "picture.png") as picture:
        assert picture.width > 500


def test_the_ppo_example(standard_promotion, monkeypatch, capsys):
    ppo = run_example(monkeypatch, "ppo.py", "--updates", 10)
    results = re.findall(r"(With\w*) fuse_scans: [\d.]+ s .* last reward (.*)", capsys.readouterr().out)
    assert [run for run, reward in results if float(reward) > 0.7] == ["Without", "With"]  # A guess earns 0.25.
    key = jax.random.key(0)
    with jax.numpy_rank_promotion("allow"):
        lines = jc.explain(jc.fuse_scans(ppo["update"]), jax.eval_shape(ppo["start"], key), key, platform="cuda")
    assert lines.count("scan: fused") == 3  # The rollout, the advantages, and the GRU in the loss.


def test_the_transducer_example_starts_to_learn(standard_promotion, monkeypatch, capsys):
    run_example(monkeypatch, "transducer.py", "--steps", 30)
    first, last = map(float, re.findall(r"loss +([\d.]+)", printed := capsys.readouterr().out))
    assert last < first / 2 and re.search(r"error rate: [\d.]+%", printed)


def recurrent(*cells, projection=None, layers=1, **options):
    def call(cell, x, implementation):
        sizes = dict(num_layers=layers, bidirectional="bidirectional" in options, projection_size=projection)
        weights = jc.init_weights(jax.random.key(0), cell, 4, 8, dtype=x.dtype, **sizes)
        return getattr(jc, cell)(x, weights, implementation=implementation, **options)

    return [partial(call, cell) for cell in cells or ("lstm", "gru", "rnn")]


def scan(x, scan=jc.scan, **how):
    return scan(lambda h, x: (jnp.tanh(h + x),) * 2, x[:, 0], x.swapaxes(0, 1), **how)


plain_scan = partial(scan, scan=jax.lax.scan)


def convolutions(precision):
    kernel = np.ones((3, 2, 4), np.float16)
    options = dict(kernel=kernel, precision=precision)
    return [partial(jc.conv_transpose, **options), partial(jc.conv_data_grad, input_size=7, **options)]


USUAL, WIDE = ("float16", "bfloat16", "float32"), ("float64",)
LOSS, ALIGN = (
    [partial(fn, labels=[[1], [2]], normalize=normalize) for normalize in (True, False)]
    for fn in (jc.ctc_loss, jc.ctc_align)
)
TRANSDUCERS = [
    lambda x, **how: jc.rnnt_loss(x[:, :, None], [[], []], **how),
    lambda x, **how: jc.rnnt_joint_loss(x, x[:, :2], x[0, :4], None, [[1], [2]], **how),
]
STACK = dict(layers=2, bidirectional=True, lengths=[5, 2], dropout=0.5, key=np.zeros(2, np.uint32))
# For each row of the table: calls on a [2, 5, 4] array, and its dtypes.
SUPPORT = {
    "`scan`, `fuse_scans`": ([scan, lambda x, **how: jc.fuse_scans(plain_scan, **how)(x)], USUAL),
    "`scan` in float64": ([scan], WIDE),
    "`lstm`, `gru`, `rnn`: stacked, bidirectional, ragged, with dropout": (recurrent(**STACK), USUAL),
    "Recurrent, with `reverse`": (recurrent(reverse=True), USUAL),
    "Recurrent, with `mask`": (recurrent(mask=np.ones((2, 5), bool)), USUAL),
    "Recurrent, with `resets`": (recurrent(resets=np.ones((2, 5), bool)), USUAL),
    "`lstm` with `cell_clip`": (recurrent("lstm", cell_clip=1.0), USUAL),
    "`lstm` with a projection smaller than H": (recurrent("lstm", projection=7), USUAL),
    "`lstm` with any other projection": (recurrent("lstm", projection=8), USUAL),
    'Recurrent, in float32 at `precision="highest"`': (recurrent(precision="highest"), ("float32",)),
    "Recurrent, in float64": (recurrent(), WIDE),
    "`ctc_loss`, with or without `normalize`": (LOSS, USUAL),
    "`ctc_loss` in float64": (LOSS, WIDE),
    "`ctc_align`, with or without `normalize`": (ALIGN, USUAL),
    "`ctc_align` in float64": (ALIGN, WIDE),
    "`ctc_beam_search`, with a beam of up to 128": ([partial(jc.ctc_beam_search, beam_size=128)], USUAL),
    "`ctc_beam_search`, with a wider beam": ([partial(jc.ctc_beam_search, beam_size=129)], USUAL),
    "`rnnt_loss`, `rnnt_joint_loss`": (TRANSDUCERS, USUAL),
    "`ctc_beam_search` and the transducer losses in float64": ([jc.ctc_beam_search, *TRANSDUCERS], WIDE),
    "Convolutions, in any dtype and precision": (convolutions(None) + convolutions("highest"), USUAL + WIDE),
    "Normalizations, in any dtype": ([jc.divisive_normalization, jc.local_response_normalization], USUAL + WIDE),
    "Normalizations with unequal weights or sizes, `renormalize`, or constants that are arrays": (
        [partial(jc.divisive_normalization, **o) for o in ({"window": [1, 2]}, {"renormalize": True}, {"k": [1] * 4})],
        USUAL + WIDE,
    ),
    "Symbolic shapes, in `jax.export`": ([scan, *recurrent("gru"), jc.divisive_normalization], ("float32",)),
}
TABLE = re.findall(r"^\| (.*) \| (yes|no) \| (yes|no) \| (yes|no) \|$", PAGES["docs/implementations.md"], re.MULTILINE)


def test_the_table_of_support_has_these_rows():
    assert [row for row, *_ in TABLE] == list(SUPPORT)


@pytest.mark.parametrize("row, fused, cudnn, xla", TABLE)
def test_the_table_of_support(installed, x64, row, fused, cudnn, xla):
    shape = jax.export.symbolic_shape("b, 5, 4") if "Symbolic" in row else (2, 5, 4)

    def takes(call, dtype, implementation):
        try:
            jax.eval_shape(partial(call, implementation=implementation), jax.ShapeDtypeStruct(shape, dtype))
        except NotImplementedError:
            return "no"
        return "yes"

    calls, dtypes = SUPPORT[row]
    for implementation, stated in dict(fused=fused, cudnn=cudnn, xla=xla).items():
        assert {takes(call, dtype, implementation) for call in calls for dtype in dtypes} == {stated}, implementation
