import csv
import json

import pytest

from ckiree.tools.miopen import driver, grammar
from ckiree.tools.miopen.problems import directions, problem_of

SMALL = "convfp16 -n 2 -c 4 -H 5 -W 6 -k 6 -g 2"
LOGGED = (
    "convbfp16 -n 32 -c 256 -H 56 -W 28 -k 512 -y 3 -x 1 -p 1 -q 0 -u 2 -v 1 -l 1 -j 1 "
    "--in_layout NHWC --fil_layout NHWC --out_layout NHWC -m conv -g 32 -F 4 -t 1 -S -1"
)


def parsed(text):
    return grammar.parse_file(text, "file", {})[0][0]


def test_a_logged_command():
    command = parsed(LOGGED)
    problem = problem_of(command, *directions(command))
    assert (problem.x.shape, problem.dy.shape) == ((32, 56, 28, 256), (32, 28, 28, 512))
    assert (problem.outputs()[0].shape, problem.out_dtype) == ((512, 3, 1, 8), "bfloat16")


def test_the_defaults_and_masks():
    problem = problem_of(parsed("conv"), "fwd")
    assert (problem.x.shape, problem.w.shape, problem.dtype) == ((100, 3, 32, 32), (32, 3, 3, 3), "float32")
    assert directions(parsed("conv")) == ["fwd", "bwd_data", "bwd_weight"]
    assert directions(parsed("conv -F 6")) == ["bwd_data", "bwd_weight"]


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("-_ 3 -! 9 -@ 2 -$ 1 -# 2 -^ 3  # 3-D", (100, 32, 4, 30, 30)),
        ("-z same -y 5 -u 2 -H 9", (100, 32, 5, 32)),
        ("-z valid -p 4", (100, 32, 30, 30)),
        ("-z same -l 2", (100, 32, 28, 30)),
        ("-m trans -u 2 -p 1 -Y 1", (100, 32, 64, 34)),
    ],
)
def test_output_shapes(flags, shape):
    assert problem_of(parsed(f"conv {flags}"), "fwd").outputs()[0].shape == shape


def test_each_tensor_has_its_own_layout():
    problem = problem_of(parsed("conv -I CHWN -f NHWC"), "fwd")
    assert (problem.x.order, problem.w.order, problem.out_order) == ((1, 2, 3, 0), (0, 2, 3, 1), (0, 1, 2, 3))


def test_a_file_as_people_have_it(command, tmp_path):
    lines = [
        "# layers",
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {SMALL} -F 1",
        "",
        "MIOpen(HIP): Info [FindConvFwdAlgorithm] it's found",
        "./bin/MIOpenDriver bnormfp16 -n 2",
        f"\t{SMALL} --forw 1 -u 1  # again",
        "MIOpenDriver conv -g 2 -F 2",
        f"{SMALL} -F 4 -V 0",
    ]
    (tmp_path / "log").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    status, table, errors = command("miopen --commands-file log -t 1 -i 2 --json r.json --csv r.csv")
    assert status == 1 and "the first on line 5" in errors and "1 of 3 failed; line 7, bwd_data: -g 2" in errors
    rows = json.loads((tmp_path / "r.json").read_text())
    expected = [(2, 2, "correct"), (7, 1, "failed"), (8, 1, "unchecked")]
    assert [(row["line"], row["count"], row["status"]) for row in rows] == expected
    assert rows[0]["tflops"] * rows[0]["ms"] * 1e9 == pytest.approx(2 * 2 * 6 * 2 * 12 * 9)
    cells = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert (cells[0]["command"], float(cells[0]["ms"])) == (f"{SMALL} -F 1", rows[0]["ms"])
    assert cells[1]["error"] == "'-g 2 must divide both -c 3 and -k 32"
    assert table.splitlines()[1].split()[:3] == ["2", "2", "fwd"]


@pytest.mark.parametrize(
    "text",
    [
        "conv -n 2 -c 8 -M 1 --gpubuffer_check 2 -N 1 -& 3 --use_hip_graph 1 -g 0 --conv_stride_d 0 --dilation_d 0",
        " 50%|##   | step #3MIOpen(HIP): Command [Log] ./bin/MIOpenDriver conv -n 2 -c 8MIOpen(HIP): Info [Find] 3",
        "\x1b[36m[rank 0]\x1b[0m MIOpenDriver conv -n 2 -c 8\x1b[0m",
        "HIP_VISIBLE_DEVICES=0 /opt/rocm/bin/MIOpenDriver conv \\\n  -n 2 \\\n  -c 8 2>&1 | tee out.txt",
        'MIOpenDriver conv -n 2 -c 8; echo "done"',
        '{"command": "MIOpenDriver conv -n 2 -c 8", "ms": 3},',
        "Run `MIOpenDriver conv -n 2 -c 8` to see it.",
    ],
    ids=range(7),
)
def test_a_command_among_other_text(text):
    assert problem_of(parsed(text), "fwd") == problem_of(parsed("conv -n 2 -c 8"), "fwd")


def test_what_is_skipped_is_counted(command, tmp_path):
    lines = [
        b"Epoch 1: 20 \xb0C",
        b"conv layer 1 -> 2",
        b"MIOpenDriver bnorm -n 1",
        b"layernorm --input 2x4",
        b"pool -n 1",
    ]
    (tmp_path / "log").write_bytes(b"\n".join([*lines, lines[2], f"{SMALL} -F 1".encode()]))
    status, table, notes = command("miopen --commands-file log")
    assert (status, table.splitlines()[1].split()[0]) == (0, "7")
    assert notes.splitlines() == [
        "ckiree: other operations skipped: 4 (2 bnorm, 1 layernorm, 1 pool), the first on line 3",
        "ckiree: lines with no command skipped: 2, the first on line 1",
    ]


def test_the_default_math_type_allows_tf32():
    lines = ("conv -M 0", "conv -M 1", "convfp16 -M 0")
    assert [problem_of(parsed(line), "fwd").compute_dtype for line in lines] == ["tf32", None, None]


def test_a_transposed_command_with_mixed_layouts(ckiree):
    (row,) = json.loads(ckiree(f"miopen {SMALL} -m trans -u 2 -Y 1 -b 1 -O NHWC -F 1 --json -"))
    assert (row["direction"], row["status"], row["ms"]) == ("fwd", "correct", None)


def test_a_wrong_result_fails(ckiree, monkeypatch):
    monkeypatch.setattr(driver, "mismatch", lambda *arguments, out: "planted")
    assert "fwd: planted" in ckiree(f"miopen {SMALL} -F 1", status=1)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "either a DRIVER"),
        ("convfp64", "convfp64"),
        ("bnormfp16 -m 1 -n 8", "lacks MIOpenDriver's operation 'bnormfp16'"),
        ("./bin/MIOpenDriver conv -_ 3 -# 0", "--conv_stride_d"),
        ("conv -I NCHWc", "an order of NCHW"),
        ("--commands-file typo", "typo, line 1: Invalid value for 'DRIVER'"),
        ("conv -F 8", "--forw"),
        ("conv -I NDHWC", "--spatial_dim 2"),
        ("conv -Z 1", "--tensor_vect"),
        ("conv -y 40", "does not fit"),
        ("conv -m trans -Y 1", "less than the stride"),
        ("conv -n 100000 -c 100000 -H 100", "GiB of memory"),
        ("conv --json absent/r.json", "cannot write"),
        ("--commands-file number", "number, line 3: Invalid value for '-n'"),
        ("--commands-file quote", "quote, line 1: No closing quotation"),
        ("--commands-file empty", "no convolution"),
    ],
)
def test_a_mistake_is_one_line(ckiree, tmp_path, line, words):
    files = {"number": "conv\n\nconv -n x", "quote": "conv -n '1", "empty": "# conv", "typo": "convfp61 -n 1"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert words in ckiree(f"miopen {line}", status=2)
