"""What importing the package gives, and what it costs."""

import subprocess
import sys

import tasnir_a2d2 as ta


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


def test_every_public_name_loads():
    types = {"Dataset", "Sample", "Camera", "Transform", "PointCloud", "Box", "Taxonomy", "Error"}
    assert {"open", "baselines", *types} <= set(dir(ta))
    assert all(getattr(ta, name) is not None for name in dir(ta))


def test_heavy_libraries_load_only_when_used(labelled_folder):
    loaded = "import sys; print(*{'numpy', 'numba', 'torch', 'h5py', 'baselines'} & {*sys.modules})"
    assert python(f"import tasnir_a2d2.cli; {loaded}").stdout == "\n"
    read = f"import tasnir_a2d2 as ta; ta.open({str(labelled_folder)!r})[0].point_labels()"
    assert python(f"{read}; {loaded}").stdout == "numpy\n"


def test_a_users_own_devkit_package_is_named(tmp_path):
    (tmp_path / "devkit.py").touch()
    assert f"{tmp_path}/devkit.py) shadows" in python("import tasnir_a2d2", cwd=tmp_path).stderr
