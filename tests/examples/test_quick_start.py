import json
import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "quick-start.md"


def test_the_quick_start_s_commands_work_in_order(redis_outside, names, tiny_model, tmp_path):
    install, *blocks = re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert install == "make demo\n"
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "EMBEDSTREAM_BROKER": redis_outside.url,
        "EMBEDSTREAM_INPUT": names.input,
        "EMBEDSTREAM_OUTPUT": names.output,
        "EMBEDSTREAM_MODEL": str(tiny_model),
    }
    ran = subprocess.run(
        ["sh", "-ec", "".join(blocks)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert all(words in ran.stdout for words in ("Nearest to", "Ready to run", "caught up"))
    embedded = [json.loads(line)["id"] for line in (tmp_path / "vectors.jsonl").read_text().splitlines()]
    # Only one id's results have an order.
    assert sorted(message.key.decode() for message in redis_outside.read(names.output)) == sorted(embedded)
    assert len(embedded) == 2
