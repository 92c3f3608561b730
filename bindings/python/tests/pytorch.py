"""PyTorch's tensors. Only `make test-ecosystem` has PyTorch, so it alone names this file."""

import pytest
import torch
from rig import members, together
from torch.multiprocessing.reductions import StorageWeakRef

import byway


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32])
def test_strided_tensors_move_in_place(pair, dtype):
    data, target = torch.rand(60, 70).mul(99).to(dtype), torch.zeros(70, 120).to(dtype)
    request = pair.there.start_recv(target[:, ::2])
    pair.here.send(pair.to_there, data.T)
    request.wait()
    assert torch.equal(target.float()[:, ::2], data.float().T)
    assert not target.float()[:, 1::2].any()
    assert pair.here.window(data).dtype == pair.here.allocate(1, dtype).dtype == str(dtype)[6:]


def test_pages_of_bfloat16_move_by_tensors_of_indices(pair):
    theirs = torch.rand(3, 2, 10, 4, 6, 8).bfloat16()
    ours = torch.zeros(3, 2, 5, 4, 3, 8, dtype=torch.bfloat16)
    remote, here, there = pair.expose(theirs[..., 3:, :]).pages(2), [4, 0], [1, 9]
    pair.here.window(ours).pages(2).read(torch.tensor(here), remote, torch.tensor(there).int())
    assert torch.equal(ours[:, :, here], theirs[:, :, there, :, 3:])
    with pytest.raises(byway.DTypeError, match=r"float16 .* bfloat16"):
        pair.here.window(ours.half()).pages(2).read(here, remote, there)


def test_bfloat16_is_combined_by_name_and_by_a_function():
    def member(group):
        data = torch.full((3, 4), group.rank + 1.5, dtype=torch.bfloat16)
        group.allreduce(data[:, 0])
        group.allreduce(data[:, 1], torch.sub)
        assert data[2, :3].tolist() == [4, -1, group.rank + 1.5]

    with members(2, "sm") as team:
        together(team, member)


def test_a_tensor_cannot_be_resized_under_a_window(alone):
    endpoint, _ = alone
    tensor = torch.zeros(100, dtype=torch.bfloat16)
    address = tensor.data_ptr()
    with endpoint.window(tensor[10:20]):
        for resize in (lambda: tensor.untyped_storage().resize_(0), lambda: tensor.resize_(10**6)):
            with pytest.raises(RuntimeError, match="not resizable"):
                resize()
    assert tensor.data_ptr() == address


@pytest.mark.parametrize("forsake", [torch.Tensor.set_, lambda it: setattr(it, "data", it + 1)])
def test_the_memory_outlives_a_tensor_that_moves_on(alone, forsake):
    endpoint, peer = alone
    tensor = torch.zeros(1 << 20)
    ghost, request = StorageWeakRef(tensor.untyped_storage()), endpoint.start_recv(tensor)
    forsake(tensor)
    assert not ghost.expired()
    endpoint.send(peer, torch.ones(1 << 20))
    request.wait()
    assert ghost.expired()


def test_a_parameter_is_sent_and_a_tensor_without_plain_memory_is_refused(alone):
    endpoint, peer = alone
    for tensor in (torch.nn.Parameter(torch.ones(3)), torch.zeros(0), torch.tensor(2.5)):
        endpoint.send(peer, tensor)
        assert endpoint.recv_bytes()[0] == tensor.detach().numpy().tobytes()
    conjugate = torch.ones(3, dtype=torch.cfloat).conj()
    for tensor in (conjugate, conjugate.imag, torch.eye(2).to_sparse(), torch.ones(2).to("meta")):
        with pytest.raises((BufferError, ValueError)):
            endpoint.send(peer, tensor)


def test_an_allocated_window_becomes_a_tensor(alone):
    endpoint, _ = alone
    window = endpoint.allocate((2, 3), torch.bfloat16)
    tensor, values = torch.from_dlpack(window), torch.rand(2, 3).bfloat16()
    remote = endpoint.attach(window.key())
    remote.put(values)
    remote.flush()
    assert torch.equal(tensor, values)
