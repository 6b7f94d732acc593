"""Training under Drover, on however many ranks run this, against the same training in one process."""

import contextlib
import copy
import io
import math

import pytest
import torch
from model import BATCH, Net, distance, follow, loss_of, pair, share
from torch import nn
from torch.utils.checkpoint import checkpoint

import drover

TOLERANCE = 1e-4


@pytest.mark.parametrize("rule", ["Lamb", "AdamW", "SGD"])
def test_follows_the_reference_for_50_steps(job, rule):
    loss, weights = follow(job, rule)
    print(f"{rule} on {job.world} x {job.device}: loss within {loss:.1e}, weights within {weights:.1e}")
    assert loss < TOLERANCE and weights < TOLERANCE


@pytest.mark.parametrize("options", [{"overlap": False}, {"shard_group": 1}])
def test_options_leave_the_result_alone(job, options):
    assert max(follow(job, "AdamW", steps=8, **options)) < TOLERANCE


def both(job, **options):
    model, reference = pair(job)
    ours = drover.SGD(model, lr=0.05, momentum=0.9, weight_decay=0.1, bucket_bytes=2048, **options)
    return model, ours, reference, torch.optim.SGD(reference.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)


def reference_step(reference, theirs, step, set_to_none=True):
    theirs.zero_grad(set_to_none)
    loss_of(reference, step).backward()
    theirs.step()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("through_model", [True, False])
def test_zero_grad_either_way(job, set_to_none, through_model):
    model, ours, reference, theirs = both(job)
    for step in range(1, 8):  # With zeros in place of None, the rare parameter goes on moving.
        (model if through_model else ours).zero_grad(set_to_none)
        loss_of(model, step, share(job)).backward()
        ours.step()
        reference_step(reference, theirs, step, set_to_none)
    assert distance(model, reference) < TOLERANCE


@pytest.mark.parametrize("no_sync", [True, False])
def test_accumulation(job, no_sync):
    model, ours, reference, theirs = both(job)
    rows = share(job)
    size = 2 if job.rank % 2 == 0 else 1  # Ranks need not have as many micro-batches.
    for step in range(1, 6):
        ours.zero_grad()
        for at in range(0, len(rows), size):
            last = at + size == len(rows)
            with ours.no_sync() if no_sync and not last else contextlib.nullcontext():
                (loss_of(model, step, rows[at : at + size]) * size / len(rows)).backward()
            assert ours._gradients._sending == (last and step > 1), "only the last backward overlaps"
        ours.step()
        reference_step(reference, theirs, step)
    assert distance(model, reference) < TOLERANCE


def test_a_rank_may_have_no_samples(job):
    model, ours, reference, theirs = both(job)
    for step in range(1, 5):
        ours.zero_grad()
        if job.rank == step % job.world:
            (loss_of(model, step) * job.world).backward()
        ours.step()
        reference_step(reference, theirs, step)
    assert distance(model, reference) < TOLERANCE


def test_clip_uses_the_global_norm(job):
    model, ours, reference, theirs = both(job, clip=0.1)
    for step in range(1, 5):
        ours.step(lambda step=step: (ours.zero_grad(), loss_of(model, step, share(job)).backward()))
        theirs.zero_grad()
        loss_of(reference, step).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1).item()
        theirs.step()
        assert norm > 0.1 and ours.report().grad_norm == pytest.approx(norm, rel=TOLERANCE)
    assert distance(model, reference) < TOLERANCE


def test_loss_scaling_skips_an_overflow_on_one_rank_everywhere(job):
    model, ours, reference, theirs = both(job, loss_scale="dynamic", growth_interval=3)
    scales = []
    for step in range(1, 7):
        ours.zero_grad()
        overflow = math.inf if step == 2 and job.rank == job.world - 1 else 1
        ours.scale(loss_of(model, step, share(job)) * overflow).backward()
        ours.step()
        assert ours.report().skipped == (step == 2)
        scales.append(ours.report().loss_scale / 2**14)
        if step != 2:
            reference_step(reference, theirs, step)
    assert scales == [2, 1, 1, 1, 2, 2] and ours.report().applied == 5
    assert distance(model, reference) < TOLERANCE


def mean_gradient_step(job, reference, theirs, step, context=contextlib.nullcontext):
    """Rounds as the ranks do, by running each one's share apart."""
    theirs.zero_grad()
    n = BATCH // job.world
    for rank in range(job.world):
        with context():
            loss = loss_of(reference, step, range(rank * n, rank * n + n))
        loss.backward()
    for p in reference.parameters():
        if p.grad is not None:
            p.grad /= job.world
    theirs.step()


def test_autocast(job):
    model, ours, reference, theirs = both(job)

    def autocast():
        return torch.autocast(job.device.type, torch.bfloat16)

    for step in range(1, 4):
        reference.load_state_dict(reference.state_dict() if step == 1 else model.state_dict())
        ours.zero_grad()
        with autocast():
            loss = loss_of(model, step, share(job))
        loss.backward()
        ours.step()
        mean_gradient_step(job, reference, theirs, step, autocast)
        assert distance(model, reference) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_parameters_keep_updates_too_small_for_them(job, dtype):
    half, clamped = (nn.Parameter(torch.ones(300, dtype=dtype, device=job.device)) for _ in range(2))
    full = nn.Parameter(torch.ones(7, device=job.device))
    optimizer = drover.SGD([half, full, clamped], lr=1e-4, reduce_fp32=dtype == torch.float16)
    for step in range(100):
        optimizer.zero_grad()
        (half.sum() + full.sum() + clamped.sum()).backward()
        optimizer.step()
        if step == 89:
            with torch.no_grad():
                clamped.fill_(0.5)
    for p, want in ((half, 0.99), (full, 0.99), (clamped, 0.499)):
        master = optimizer.master(p)
        torch.testing.assert_close(master, torch.full_like(master, want), rtol=1e-5, atol=0)
        assert torch.equal(p.cpu(), master.to(p.dtype))


def test_weights_and_gradients_are_views_that_keep_their_layout(job):
    model, optimizer, _, _ = both(job)
    places = []
    for step in (3, 6):
        optimizer.zero_grad()
        assert all(p.grad is None for p in model.parameters())
        loss_of(model, step).backward()
        places.append([(p.data_ptr(), p.grad.data_ptr()) for p in model.parameters() if p.grad is not None])
        optimizer.step()
    assert places[0] == places[1]
    assert len({weight - grad for weight, grad in places[0]}) == 1, "two flat buffers of one layout"
    assert model.conv.weight.stride() == model.conv.weight.grad.stride() == (27, 1, 9, 3)
    assert model.transposed.stride() == (1, 16) and model.strided.is_contiguous()
    assert model.head.weight is model.embed.weight


def test_the_model_outlives_the_optimizer_and_saves_as_usual(job):
    model = Net(0).to(job.device)
    model.norm.bfloat16()
    optimizer = drover.Lamb(model)
    weights, before = model.state_dict(), copy.deepcopy(model.state_dict())
    file = io.BytesIO()
    torch.save(model.norm.state_dict() | {"scalar": model.scalar}, file)
    assert file.tell() < 3000, "it holds the whole flat buffer"
    optimizer.close()
    del optimizer, model
    torch.testing.assert_close(weights, before, rtol=0, atol=0)


def test_weights_loaded_later_are_trained(job):
    model, ours, reference, theirs = both(job)
    for m in (model, reference):
        m.load_state_dict(Net(7).state_dict())
    loss_of(model, 1, share(job)).backward()
    ours.step()
    reference_step(reference, theirs, 1)
    assert distance(model, reference) < TOLERANCE


def test_gradients_set_by_hand(job):
    p = nn.Parameter(torch.zeros(3, 100, device=job.device))
    optimizer = drover.SGD([p], lr=1)
    p.grad = torch.full_like(p, 2.0 * job.rank)
    optimizer.step()
    p.grad.fill_(1)
    optimizer.step()
    torch.testing.assert_close(p.detach(), torch.full_like(p, -job.world))


def train_beside(job, model, run, reference_run=None):
    """Trains model with run(model, x), and a copy of it in one process."""
    model = model.to(job.device)
    reference = copy.deepcopy(model)
    ours, theirs = drover.SGD(model, lr=0.1), torch.optim.SGD(reference.parameters(), lr=0.1)
    for step in range(4):
        x = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step)).to(job.device)
        ours.zero_grad()
        run(model, x[list(share(job))]).square().mean().backward()
        ours.step()
        theirs.zero_grad()
        (reference_run or run)(reference, x).square().mean().backward()
        theirs.step()
    assert distance(model, reference) < TOLERANCE


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_layer_that_is_recomputed_twice(job, reentrant):
    def run(model, x):
        for _ in range(2):
            x = checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)
        return x

    train_beside(job, layers(), run)


def test_sparse_gradients(job):
    torch.manual_seed(0)
    train_beside(job, nn.Embedding(9, 4, sparse=True), lambda model, x: model(x.abs().long()))


def test_recurrent_layers(job):
    torch.manual_seed(0)
    train_beside(job, nn.LSTM(8, 5), lambda model, x: model(x.reshape(1, -1, 8))[0])


def test_compile(job, request):
    compiled = torch.compile(lambda model, x: model(x), backend=request.config.getoption("backend"), fullgraph=True)
    train_beside(job, layers(), compiled, lambda model, x: model(x))


def test_compile_around_the_whole_step(job):
    model, reference = layers().to(job.device), layers().to(job.device)
    x = torch.ones(2, 8, device=job.device)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    ours, theirs = drover.AdamW(model), torch.optim.AdamW(reference.parameters())
    for _ in range(3):
        torch.compile(step, backend="aot_eager")(model, ours)
        step(reference, theirs)
    assert distance(model, reference) < TOLERANCE


def test_two_optimizers(job):
    model, reference = pair(job)
    ours = [drover.AdamW([group], lr=0.02, model=model) for group in model.groups()]
    theirs = torch.optim.AdamW(reference.groups(), lr=0.02)
    for step in range(1, 5):
        model.zero_grad()
        loss_of(model, step, share(job)).backward()
        for optimizer in ours:
            optimizer.step()
        reference_step(reference, theirs, step)
    assert distance(model, reference) < TOLERANCE


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_generators_backward_may_pass_through_a_discriminator_that_has_stepped(job, set_to_none):
    def train(rule, rows):
        models = nn.ModuleList([layers(), layers()]).to(job.device)
        generator, discriminator = models
        for_generator, for_discriminator = (rule(m.parameters(), lr=0.1) for m in models)
        for step in range(4):
            x = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))[list(rows)].to(job.device)
            discriminator.zero_grad(set_to_none)
            fake = generator(x)
            discriminator(x).square().mean().backward()
            (discriminator(fake.detach()) - 1).square().mean().backward()
            for_discriminator.step()
            generator.zero_grad(set_to_none)
            discriminator(fake).square().mean().backward()
            for_generator.step()
        return models

    assert distance(train(drover.SGD, share(job)), train(torch.optim.SGD, range(BATCH))) < TOLERANCE


def test_a_stream_of_the_scripts_own(job):
    if job.device.type != "cuda":
        pytest.skip("needs a GPU")
    model, ours, reference, theirs = both(job)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for step in range(1, 5):
            ours.zero_grad()
            loss = loss_of(model, step, share(job))
            torch.cuda._sleep(20_000_000)  # A step on any other stream would overtake backward.
            loss.backward()
            ours.step()
    torch.cuda.current_stream().wait_stream(stream)
    for step in range(1, 5):
        reference_step(reference, theirs, step)
    assert distance(model, reference) < TOLERANCE
