from stepline.config import Config
from stepline.job.dependencies import model_files


def tracked(folder, files, **stage):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text)
    return set(model_files(Config.model_validate({"folder": folder, "stages": [stage]})))


def test_a_package_s_own_modules_count_and_are_not_run(tmp_path):
    used = {
        "nets/__init__.py": "raise SystemExit",
        "nets/big.py": "import torch\nfrom .cell import X",
        "nets/cell.py": "",
    }
    assert tracked(tmp_path, {**used, "nets/unused.py": ""}, model="nets.big:Net") == set(used)


def test_a_language_model_s_folder_counts(tmp_path):
    used = {"lm/config.json": "", "lm/model.safetensors": ""}
    assert tracked(tmp_path, {**used, "lm/README.md": ""}, model="hf:lm") == set(used)


def test_text_in_args_that_names_no_file_is_passed_over(tmp_path):
    args = {"texts": ["", ".", "/", "~nobody-here", "a\0b", "x" * 5000], "nested": {"table": "table.bin"}}
    assert tracked(tmp_path, {"m.py": "", "table.bin": "", "notes.txt": ""}, model="m.py:M", args=args) == {
        "m.py",
        "table.bin",
    }
