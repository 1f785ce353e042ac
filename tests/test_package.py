import subprocess
import sys

import jaxcam


def test_import_does_not_load_numpy_or_av():
    code = "import sys, jaxcam, jaxcam.cli.main; print({'numpy', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_public_name_is_documented():
    for name in jaxcam.__all__:
        assert getattr(jaxcam, name).__doc__
