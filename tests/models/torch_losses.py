"""Cases of torch_cases.py: losses that are no mean over rows, and hooks on gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sortie
from sortie.torch import Pipeline
from torch_harness import assert_close, case, compare, pair, sgd
from torch_models import OneProcess

WEIGHTS = torch.tensor([0.2, 3.0, 1.0, 0.5, 2.0])


def flat(output, labels, **settings):
    return F.cross_entropy(output.flatten(0, 1), labels.flatten(), **settings)


def shifted(output, labels):
    rows, length, classes = output.shape
    size = rows * (length - 1)
    return F.cross_entropy(output[:, :-1].reshape(size, classes), labels[:, 1:].reshape(size))


def masked_in_place(output, labels):
    labels = labels.clone()
    labels[labels == 2] = -100
    return flat(output, labels) + 0.1 * output.logsumexp(-1).square().mean()


def by_hand(output, labels):
    kept = labels != -100
    return (output.square().sum(-1) * kept).sum() / kept.sum().clamp(min=1)


def added_in_place(output, labels):
    loss = flat(output, labels)
    loss += 0.1 * output.square().mean()
    loss /= 2
    return loss


def divided_in_place(output, labels):
    loss = flat(output, labels, reduction="sum")
    loss /= (labels != -100).sum()
    return loss


def with_a_metric(output, labels):
    flat(output, labels).exp()
    (output.argmax(-1) == labels)[output[..., 0] > 0].float().mean()
    return 2 * flat(output, labels)


def counted_from_a_mean(output, labels):
    count = (labels != -100).sum()
    return flat(output, labels).nan_to_num() * count, count


def row_by_row(output, labels):
    pairs = zip(output, labels, strict=True)
    return torch.stack(
        [F.cross_entropy(o, t.clamp(min=0), ignore_index=7) for o, t in pairs]
    ).mean()


def guarded(output, labels):
    return flat(output, labels) if (labels != -100).any() else 0 * output.sum()


def with_a_rare_term(output, labels):
    loss, rare = flat(output, labels.clamp(min=0)), labels[:, 0] < 0
    return (
        loss + F.cross_entropy(output[rare][:, 0], labels[rare][:, 0] * 0) if rare.any() else loss
    )


LOSSES = {
    "none ignored": lambda o, t: flat(o, t.clamp(min=0)),
    "rare term": with_a_rare_term,
    "weights": lambda o, t: flat(o, t, weight=WEIGHTS.to(o), label_smoothing=0.1),
    "module": lambda o, t: nn.CrossEntropyLoss(WEIGHTS.to(o))(o.transpose(1, 2), t),
    "nll": lambda o, t: F.nll_loss(o.log_softmax(-1).mT, t.clamp(min=0), ignore_index=0),
    "two": lambda o, t: flat(o, t) + 0.3 * F.cross_entropy(o[:, 0], t[:, 0], WEIGHTS.to(o)),
    "picked": lambda o, t: F.cross_entropy(o[t > 0], t[t > 0]),
    "picked mse": lambda o, t: F.mse_loss(o[t > 0][:, 0], t[t > 0].float()),
    "picked mean": lambda o, t: flat(o, t, reduction="none")[t.flatten() >= 0].mean(),
    "weighted mse": lambda o, t: F.mse_loss(o[..., 0], o[..., 1], weight=t.clamp(min=0).float()),
    "item": lambda o, t: (flat(o, t, reduction="sum"), (t != -100).sum().item()),
    **{
        one.__name__: one
        for one in (shifted, masked_in_place, by_hand, with_a_metric, counted_from_a_mean)
    },
    "added in place": added_in_place,
    "divided in place": divided_in_place,
    "over a number": lambda o, t: flat(o, t, reduction="sum") / max((t != -100).sum().item(), 1),
    "roots of rows": lambda o, _: torch.stack([row.square().mean().sqrt() for row in o]).mean(),
    "row by row": row_by_row,
    "guarded": guarded,
}


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 5))


def labelled_batches():
    """Some micro-batches are empty, and some have only ignored labels."""
    torch.manual_seed(1)
    batches = []
    for rows, ignored in ((7, slice(4, 6)), (7, slice(2, 4)), (2, slice(0, 0))):
        labels = torch.randint(5, (rows, 4))
        labels[:, 1:][torch.rand(rows, 3) < 0.3] = -100
        labels[ignored] = -100
        batches.append((torch.randn(rows, 4, 3), labels, {}))
    return batches


def watch(model):
    """The gradients that a hook on the first layer's output sees."""
    seen = []

    def on_forward(_, inputs, output):
        if output.requires_grad:
            output.register_hook(seen.append)

    model[0].register_forward_hook(on_forward)
    return seen


@case(1, {"micro_batches": 1}, {"micro_batches": 4})
@case(2, {"dp": 2, "micro_batches": 2})
def any_mean_equals_one_process(**settings):
    for name, loss_fn in LOSSES.items():
        model = classifier()
        pipe, alone = pair(model, loss_fn, sgd, **settings)
        seen, expected = watch(model), watch(alone.model)
        try:
            compare(pipe, alone, labelled_batches()[:1])
            own = expected[0].tensor_split(settings.get("dp", 1))[pipe.rank]
            assert_close(torch.cat(seen), own)
            compare(pipe, alone, labelled_batches()[1:])
            inputs, labels, _ = labelled_batches()[0]
            assert pipe.eval(inputs, labels) == pytest.approx(alone.step(inputs, labels), rel=1e-5)
        except Exception as error:
            raise AssertionError(name) from error
        pipe.close()


@case(2, {"pp": 2}, {"dp": 2})
def stock_losses_as_they_are(**settings):
    batches = [(x[:, 0], labels[:, 0], {}) for x, labels, _ in labelled_batches()]
    compiled = torch.compile(lambda o, t: F.cross_entropy(o, t), backend="eager")
    for loss_fn in (F.cross_entropy, nn.CrossEntropyLoss(WEIGHTS), nn.NLLLoss(WEIGHTS), compiled):
        compare(*pair(classifier(), loss_fn, sgd, micro_batches=3, **settings), batches)


@case(1)
def a_count_that_cannot_be_foreseen():
    def hardest(output, labels):
        return flat(output, labels.where(output[..., 0] > 0, -100))

    def step(model, loss_fn):
        Pipeline(model, loss_fn, sgd, micro_batches=2).step(*labelled_batches()[0][:2])

    compare(*pair(classifier(), hardest, sgd, micro_batches=2), labelled_batches()[:2])
    with pytest.raises(sortie.InputError, match=r"Return \(sum, count\)"):
        step(classifier(), lambda o, t: hardest(o, t) + o.mean())
    inputs, labels, _ = labelled_batches()[0]
    pipe = Pipeline([classifier(), flat], lambda loss, _: loss, sgd, micro_batches=2)
    pipe.step(inputs, labels, labels=labels.clamp(min=0))
    with pytest.raises(sortie.InputError, match="a layer takes the mean"):
        pipe.step(inputs, labels, labels=labels)
    model = classifier()
    watch(model)
    with pytest.raises(sortie.InputError, match="times the true gradients"):
        step(model, hardest)
    assert_close(model.state_dict(), classifier().state_dict(), rtol=0, atol=0)


@case(1)
def a_loss_that_is_no_sum_over_rows_is_refused():
    for loss_fn in (
        lambda o, t: F.mse_loss(o[..., 0], t.float()).sqrt(),
        lambda o, t: (1 - (-flat(o, t)).exp()) * flat(o, t),
        lambda o, t: 1 - (o[..., 0].sigmoid() * (t > 0)).sum() / (o.sigmoid().sum() + 1),
    ):
        compare(*pair(classifier(), loss_fn, sgd, micro_batches=1), labelled_batches()[:1])
        with pytest.raises(sortie.InputError, match="a root, a ratio or the like"):
            Pipeline(classifier(), loss_fn, sgd, micro_batches=2).step(*labelled_batches()[0][:2])


@case(1)
def a_loss_over_pairs_of_rows_is_refused_and_a_square_shape_is_not():
    def in_batch(scores):
        return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))

    def both_views(o, t):
        both = torch.cat([o, t])
        return (both @ both.T).logsumexp(1).mean()

    def check(loss_fn, micro_batches):
        torch.manual_seed(0)
        model, batch = nn.Sequential(nn.Linear(4, 4)), (torch.randn(8, 4), torch.randn(8, 4), {})
        compare(*pair(model, loss_fn, sgd, micro_batches=micro_batches), [batch])

    for loss_fn in (
        lambda o, t: in_batch(F.normalize(o[:, :3]) @ t[:, :3].T / 0.1),
        lambda o, t: in_batch(-torch.cdist(o, t)),
        lambda o, t: (o[:, None, 0] - o[None, :, 0]).mul(t[:, None, 0]).relu().mean(),
        both_views,
    ):
        check(loss_fn, 1)
        for micro_batches in (2, 4):
            with pytest.raises(sortie.InputError, match="sets the rows against each other"):
                check(loss_fn, micro_batches)
    for loss_fn in (
        lambda o, t: (o * t).square().mean(),
        lambda o, t: (o[:, :, None] @ t[:, None]).square().mean(),
        lambda o, t: torch.cat([o[:, :2], t[:, :2]], 1).square().mean(),
        lambda o, t: torch.stack([o[:, 0], t[:, 0]], 1).square().mean(),
        lambda o, t: (o[:, :1] * t).mean() + (o.detach() @ t.T).argmax(1).sum() * 0,
    ):
        for micro_batches in (2, 4, 8):
            check(loss_fn, micro_batches)


@case(1, {})
@case(2, {"schedule": "zb-h1"}, {"dp": 2})
def a_parameters_hook_sees_its_whole_gradient(**settings):
    model, seen = classifier(), [[], []]
    alone = OneProcess(model, flat, sgd, 0.3)

    def clip(parameter):
        parameter.grad.clamp_(-0.01, 0.01)

    def update(parameter):
        parameter.data -= parameter.grad
        parameter.grad = None

    for one, into in zip((model, alone.model), seen, strict=True):
        one[2].weight.register_hook(into.append)
        one[2].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        one[0].weight.register_post_accumulate_grad_hook(clip)
        one[0].bias.register_post_accumulate_grad_hook(update)
    pipe = Pipeline(model, flat, sgd, clip_norm=0.3, micro_batches=3, **settings)
    compare(pipe, alone, labelled_batches())
    if "2" in pipe.layers:
        assert_close(*seen)
