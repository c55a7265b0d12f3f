import codecs
import subprocess
import sys

import pytest

from harness.base.errors import InputError, WriteFault
from harness.base.files import read_text, write_text
from harness.base.folders import scratch_folder
from harness.base.locks import claimed, locked
from harness.base.schema import check_format_version
from harness.base.strict_yaml import parse_yaml
from tests.support import ROOT


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16le"),
        (codecs.BOM_UTF16_BE, "utf-16be"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, mark, encoding):
    (tmp_path / "a").write_bytes(mark + "für\r\n🙂\rall\ufeffe\n".encode(encoding))

    assert read_text(tmp_path / "a") == "für\n🙂\nall\ufeffe\n"


def test_another_encoding_is_refused_by_line(tmp_path):
    (tmp_path / "a").write_bytes(codecs.BOM_UTF8 + b"a\n\xe9\n")

    with pytest.raises(InputError, match="line 2: not UTF-8"):
        read_text(tmp_path / "a")


@pytest.mark.parametrize(
    ("text", "shown"), [("qps:\xa01\nsamples: 2", r"qps:\xa01"), ("a:\n\tb: 2", r"\tb: 2")]
)
def test_a_yaml_error_shows_the_spaces_that_look_right(text, shown):
    with pytest.raises(InputError) as refusal:
        parse_yaml(text, "a.yaml")

    assert shown in str(refusal.value)


def test_every_format_up_to_the_newest_is_read():
    assert [check_format_version(stated, "a", newest=2) for stated in (1, "1", 2)] == [1, 1, 2]
    for stated in (3, 0, None, True, "one"):
        with pytest.raises(InputError, match="reads 1 to 2"):
            check_format_version(stated, "a", newest=2)


def test_a_failed_write_has_its_own_type(tmp_path):
    with pytest.raises(WriteFault, match="No such file"):
        write_text(tmp_path / "absent" / "a", "")


def test_a_write_removes_what_a_killed_writer_left_and_spares_a_live_one(tmp_path):
    script = "import sys\nfrom harness.base.files import *\nwith replacing(Path(sys.argv[1])) as f: print(f); input()"
    pipes, path = (
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True},
        tmp_path / "a[1].json",
    )
    with subprocess.Popen([sys.executable, "-uc", script, path], cwd=ROOT, **pipes) as writer:
        (theirs := tmp_path / writer.stdout.readline().strip()).touch()
        write_text(path, "")
        assert theirs.exists()
        writer.kill()

    write_text(path, "")

    assert list(tmp_path.iterdir()) == [path]


def test_a_lock_admits_one_at_a_time(tmp_path):
    for _ in range(2):
        with (
            locked(tmp_path / "new" / ".lock", "tune"),
            pytest.raises(InputError, match="Another `tokenrig tune`"),
            locked(tmp_path / "new" / ".lock", "tune"),
        ):
            pass


def test_a_folder_is_claimed_only_if_it_is_empty_or_the_commands_own(tmp_path):
    def claim(record=None):
        with claimed(tmp_path, lock, "tune", record):
            pass

    lock = tmp_path / "runs" / ".lock"
    lock.parent.mkdir()
    claim()
    (tmp_path / "study.json").touch()
    claim()
    lock.unlink()
    with pytest.raises(InputError, match=r"holds other files, such as study\.json"):
        claim()
    claim(tmp_path / "study.json")


def test_a_scratch_folder_is_kept_while_its_owner_lives_and_removed_after_a_kill(tmp_path):
    script = "import sys\nfrom harness.base.folders import *\nwith scratch_folder(sys.argv[1]) as f: print(f); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", script, tmp_path], cwd=ROOT, **pipes) as owner:
        theirs = tmp_path / owner.stdout.readline().strip()
        with scratch_folder(tmp_path) as ours:
            assert ours.stat().st_mode & 0o077 == 0
        assert theirs.is_dir()
        owner.kill()

    with scratch_folder(tmp_path):
        pass

    assert not list(tmp_path.iterdir())


def test_a_yaml_file_over_the_limit_is_refused_before_it_is_loaded(monkeypatch):
    monkeypatch.setattr("harness.base.strict_yaml.MAX_YAML_NODES", 100)
    entries = [f"key{number}: 1" for number in range(101)]
    assert len(parse_yaml("\n".join(entries[:100]), "a.yaml")) == 100
    monkeypatch.delattr("yaml.load")
    for text in ("\n".join(entries), str([1] * 101), "[" * 200):
        with pytest.raises(InputError, match="over 100 values"):
            parse_yaml(text, "a.yaml")


@pytest.mark.parametrize(
    "value", ["*hunter2", "!hunter2 x", "'hunter2", "{A: hunter2", "a: hunter2"]
)
def test_a_slip_in_yaml_shows_the_key_and_not_the_value(value):
    with pytest.raises(InputError, match="PASSWORD") as error:
        parse_yaml(f"PASSWORD: {value}", "a.yaml")
    assert "hunter2" not in str(error.value)
