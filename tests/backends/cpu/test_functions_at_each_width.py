import numpy as np
import torch
from cases import Case, laid_out
from functions.derivative_checks import check, tangents, values_and_gradients
from functions.random_functions import random_score_mod

from headwise import masks


def test_a_score_mod_and_a_custom_mask(width):
    rng, shapes = np.random.default_rng(0), [(2, 6, 70, 8), (2, 2, 200, 8), (2, 2, 200, 8)]
    q, k, v = (laid_out(rng, shape, torch.float32, "tokens first") for shape in shapes)
    case = Case(q, k, v, {"mask": masks.custom(lambda b, h, i, j: (i - j) // 70 % 2 == b)})
    check(values_and_gradients, case, random_score_mod(1))
    check(tangents, case, random_score_mod(1))
