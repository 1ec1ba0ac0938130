from chaos import PARTS, run_chaos


def test_each_part_is_killed_once(tmp_path, model_dir):
    counts = run_chaos(tmp_path, model_dir, kills=len(PARTS))
    assert [counts[part] for part in PARTS] == [1] * len(PARTS)
