import resource

import numpy as np
from torch import nn

from flodl_py._training.flat_model import FlatModel
from flodl_py._training.tensor_index import TensorIndex


def page_faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def test_a_new_momentum_costs_later_windows_no_page_faults():
    momentum = FlatModel(TensorIndex(nn.Linear(1, 1), [])).zeros(1 << 25, np.dtype(np.float32))
    before = page_faults()
    momentum += 1
    assert page_faults() - before < 32  # untouched, it takes 64 even in huge pages
    assert (momentum == 1).all()
