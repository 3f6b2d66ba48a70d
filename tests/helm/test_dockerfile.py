from tests.helm.image_steps import COPIED, ROOT


def test_the_build_context_holds_what_is_copied():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert sorted(line[1:] for line in lines if line.startswith("!")) == sorted(COPIED)
    assert all((ROOT / name).exists() for name in COPIED)
