"""Containers that are registered with PyTorch or JAX."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from torch.utils import _pytree
from transformers import BatchEncoding

import distcomm as dc

pytestmark = pytest.mark.mpi


class Labelled:
    def __init__(self, tensor, label):
        self.tensor, self.label = tensor, label


_pytree.register_pytree_node(
    Labelled, lambda x: ([x.tensor], x.label), lambda tensors, label: Labelled(*tensors, label)
)


def test_each_call_keeps_its_own_static_data(world):
    for label in "ab":
        x = torch.ones(2, requires_grad=True)
        y = world.all_reduce({"inner": Labelled(x, label)})["inner"]
        assert (type(y), y.label, y.tensor.tolist()) == (Labelled, label, [world.size] * 2)
        y.tensor.sum().backward()
        assert x.grad.tolist() == [world.size] * 2


class Computed:
    def __init__(self, tensor):
        self.tensor, self.twice = tensor, 2 * tensor


_pytree.register_pytree_node(Computed, lambda x: ([x.tensor[None]], None), lambda tensors, _: Computed(tensors[0][0]))


def test_autograd_sees_what_a_container_computes(world):
    for call, copies in ((world.all_reduce, world.size), (lambda x: dc.tile(x, 2), 2)):
        x = torch.ones(1, requires_grad=True)
        y = call(Computed(x))
        (y.tensor + y.twice).sum().backward()
        assert x.grad.item() == 3 * copies


@dataclass
class Pair:
    first: object
    second: object


torch.export.register_dataclass(Pair)


def test_a_registered_dataclass(world):
    assert world.all_reduce(Pair(1, 2)) == Pair(world.size, 2 * world.size)


def test_a_tokenizers_batch(world):
    batch = world.all_gather(BatchEncoding({"input_ids": torch.full((1, 2), world.rank)}))
    assert type(batch) is BatchEncoding
    assert batch.input_ids.tolist() == [[rank] * 2 for rank in range(world.size)]


def test_a_train_state(world):
    params = FrozenDict({"layer": {"w": jnp.full(3, world.rank + 1.0)}})
    state = TrainState.create(apply_fn=len, params=params, tx=optax.adam(0.1))
    shared = world.broadcast(state)
    assert jax.tree.structure(shared) == jax.tree.structure(state)
    stepped = shared.apply_gradients(grads=shared.params)
    np.testing.assert_allclose(stepped.params["layer"]["w"], [0.9] * 3, rtol=1e-5)


def test_a_module_is_no_tree(world):
    with pytest.raises(TypeError, match="state_dict"):
        world.all_reduce(torch.nn.Linear(1, 1))


def test_a_flax_module_is_refused_with_what_to_pass(world):
    with pytest.raises(TypeError, match="a Dense is a module; pass the variables"):
        world.all_reduce(linen.Dense(3))
