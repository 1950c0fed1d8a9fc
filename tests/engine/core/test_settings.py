import pickle

import pytest

from snapsplat.core.errors import InputError
from snapsplat.core.settings import Settings

INVALID_VALUES = {
    "subpixel": 3,
    "sparsity": 1.5,
    "max_splats": 0,
    "refine": True,
    "resolution": 63,
    "device": "mps",
    "sh_degree": 4,
    "weights": 1,
    "prior": "",
}


@pytest.mark.parametrize(("name", "value"), INVALID_VALUES.items())
def test_error_names_parameter_and_value(name, value):
    with pytest.raises(InputError, match=rf"^{name} must be .*, not {value!r}$") as error_info:
        Settings(**{name: value})
    assert error_info.value.parameter == name


def test_input_error_keeps_parameter_across_processes():
    error = pickle.loads(pickle.dumps(InputError("too low", parameter="max_splats")))
    assert (str(error), error.parameter) == ("too low", "max_splats")
