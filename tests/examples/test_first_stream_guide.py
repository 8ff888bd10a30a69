import json

from tests.support.guides import Shell, code_blocks
from tests.support.worker import free_port


def test_the_guides_commands_work_in_order(outside, names, tiny_model, postgres_server, tmp_path):
    ours = {
        "kafka://localhost:9092": outside.url,
        "postgresql://postgres@localhost/postgres": postgres_server.url,
        "=pages": f"={names.input}-pages",
        "=chunks": f"={names.output}-chunks",
    }
    install, *blocks = code_blocks("first-stream.md", "sh", ours)
    assert install == "make demo\n. .venv/bin/activate\n"  # tests/project/test_install.py covers installing.
    variables = {
        "EMBEDSTREAM_INPUT": names.input,
        "EMBEDSTREAM_OUTPUT": names.output,
        "EMBEDSTREAM_MODEL": str(tiny_model),
        "EMBEDSTREAM_PORT": str(free_port()),
    }
    with Shell(tmp_path, **variables) as shell:
        shown = "".join(shell.run("".join(blocks)))

    assert all(words in shown for words in ("Nearest to", "Ready to run", "caught up", "notes/tides.md"))
    embedded = [json.loads(line)["id"] for line in (tmp_path / "vectors.jsonl").read_text().splitlines()]
    # Results are ordered only within one id.
    assert sorted(message.key.decode() for message in outside.read(names.output)) == sorted(embedded)
    assert len(embedded) == 2
