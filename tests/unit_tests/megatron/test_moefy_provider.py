"""`moefy_provider`'s models, against the dense model and against stock's MoE model in one process."""

import re

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_utils import track_moe_metrics

import moekit
from moekit.megatron import MoELayer, moefy_provider
from moekit.megatron.compat import pop_logged_losses
from tests.megatron_setup import Training, build_gpt, start
from tests.ranks import run_on
from tests.tensors import assert_near, randn, tensor
from tests.unit_tests.megatron.dense_gpt import GATED, build, dense_config, dense_gpt, logits, whole
from tests.unit_tests.router.test_router import A, B


def _before_and_after(layout, fields, options):
    start(**layout)
    dense = dense_gpt(dense_config(**fields), use_te=fields.get("transformer_impl") == "transformer_engine")
    expected = logits(dense).detach()
    moe = moefy_provider(lambda: dense, 8, **options)()
    assert_near(logits(moe), expected)
    return [index for index, layer in enumerate(moe.decoder.layers) if isinstance(layer.mlp, MoELayer)]


KEEP_THE_LOGITS = {
    "partial": ({}, {}, {"layers": [1, 3]}),
    "fine-grained with biases": ({}, {"gated_linear_unit": True}, {"top_k": 4, "granularity": 4}),
    "fused gelu, shared expert": ({}, {"bias_activation_fusion": True}, {"shared_expert_size": 10}),
    "noisy": ({}, GATED, {"gate": "noisy"}),
    "stock's experts": ({}, GATED, {"experts": "stock"}),
    "tp and whole experts": ({"tp": 2, "etp": 1, "ep": 2}, {"gated_linear_unit": True}, {"granularity": 2}),
    "expert tp": ({"tp": 2, "ep": 2}, GATED, {"top_k": 4, "granularity": 2, "shared_expert_size": 10}),
}


@pytest.mark.parametrize("case", KEEP_THE_LOGITS)
def test_logits_are_the_dense_models(case):
    layout, fields, options = KEEP_THE_LOGITS[case]
    for converted in run_on(4 if layout else 1, _before_and_after, layout, fields, options):
        assert converted == options.get("layers", [0, 1, 2, 3])


@pytest.mark.skipif(not (HAVE_TE and torch.cuda.is_available()), reason="needs Transformer Engine and a GPU")
@pytest.mark.parametrize("grouped", [True, False])
def test_the_norm_moves_out_of_transformer_engines_mlp(grouped):
    run_on(1, _before_and_after, {}, {"transformer_impl": "transformer_engine"}, {"moe_grouped_gemm": grouped})


def _names(fields, stock_fields, options):
    start()
    ours = moefy_provider(dense_gpt, 4, **options)(dense_config(**fields))
    stock = build_gpt(dense_config(num_moe_experts=4, **fields | stock_fields), ours=False)
    return [
        (
            [(name, each.shape) for name, each in gpt.named_parameters()],
            [e.key for e in gpt.sharded_state_dict().values()],
        )
        for gpt in (ours, stock)
    ]


@pytest.mark.parametrize(
    ("fields", "stock_fields", "options"),
    [
        ({}, {"moe_ffn_hidden_size": 8}, {"init": "fresh", "top_k": 3}),
        (GATED | {"mtp_num_layers": 1}, {"moe_shared_expert_intermediate_size": 6}, {"shared_expert_size": 6}),
        ({"mtp_num_layers": 1}, {"moe_layer_freq": [0, 1, 1, 0]}, {"layers": range(1, 3)}),
    ],
    ids=["fresh", "multi-token prediction", "dense last layer"],
)
def test_parameters_and_checkpoint_keys_are_stocks(fields, stock_fields, options):
    [((parameters, keys), (stock_parameters, stock_keys))] = run_on(1, _names, fields, stock_fields, options)
    assert parameters == stock_parameters
    assert sorted(keys) == sorted(stock_keys)


def _routes_of_equal_tokens(gate):
    """Every rank's router is given the same tokens, from inside the model."""
    start(tp=2, ep=2)
    gpt = moefy_provider(dense_gpt, 4, gate=gate, layers=[0])(dense_config(**GATED))
    router, x, weights = gpt.decoder.layers[0].mlp.router, randn(4, 2, 16), []
    router.register_forward_pre_hook(lambda _, inputs: (x, *inputs[1:]))
    router.register_forward_hook(lambda _, inputs, maps: weights.append(maps[0].tolist()))
    for training in (True, False, False):
        logits(gpt.train(training))
    return weights


@pytest.mark.parametrize("gate", ["noisy", "switch"])
def test_tensor_parallel_ranks_draw_their_own_noise_and_none_in_evaluation(gate):
    (trained, *evaluated), (other_trained, *other_evaluated), *_ = run_on(4, _routes_of_equal_tokens, gate)
    assert trained != other_trained
    assert evaluated == other_evaluated == [evaluated[0]] * 2


def _from_a_launchers_config():
    """A launcher allows expert parallelism only with a number of experts, and passes its config to the provider."""
    start(tp=2, ep=2)
    config = dense_config(ep=2, num_moe_experts=4, moe_aux_loss_coeff=0.3, moe_z_loss_coeff=0.1, **GATED)
    gpt = moefy_provider(dense_gpt, 4, granularity=2, moe_z_loss_coeff=0.2)(config=config)
    assert gpt.config is config
    assert isinstance(gpt.decoder.layers[0].mlp, MoELayer)
    return config.moe_ffn_hidden_size, config.moe_aux_loss_coeff, config.moe_z_loss_coeff


def test_a_launchers_config_keeps_its_fields_unless_they_are_passed():
    assert run_on(4, _from_a_launchers_config) == [(12, 0.3, 0.2)] * 4


def _gradients_and_log(stages, scale=1):
    """Of four micro-batches in all. The log is reduced with no list of names, which needs one log on every stage."""
    training, config = Training(stages), stages[0].config
    config.grad_scale_func = lambda loss: loss * scale
    count, log = 4 // parallel_state.get_data_parallel_world_size(), {}
    training.backward(0, count)
    track_moe_metrics(1 / count, 0, None, total_loss_dict=log, num_layers=4, moe_layer_freq=config.moe_layer_freq)
    return whole(stages, lambda parameter: parameter.main_grad / scale), {name: float(log[name]) for name in log}


def _upcycled(folder, fields, layers=(2, 3), **options):
    provider = moefy_provider(dense_gpt, 4, layers=layers, dense_checkpoint=folder, moe_aux_loss_coeff=0.5, **options)
    return build(provider, dense_config(**GATED | fields))


def _stock_in_one_process(folder):
    start(seed=1)
    dist_checkpointing.save(dense_gpt(dense_config(**GATED)).sharded_state_dict(), folder)
    start()
    fields = {"moe_layer_freq": [0, 0, 1, 1], "moe_aux_loss_coeff": 0.5}
    stock = build_gpt(dense_config(**GATED, **fields, num_moe_experts=4), ours=False)
    stock.load_state_dict(_upcycled(folder, {})[0].state_dict())
    return _gradients_and_log(torch.nn.ModuleList([stock]))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("dense"))
    return folder, *run_on(1, _stock_in_one_process, folder)[0]


def _in_layout(folder, layout, fields):
    start(**layout)
    return _gradients_and_log(_upcycled(folder, fields), scale=64)


FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
MLP_RECOMPUTE = {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}


@pytest.mark.parametrize(
    ("layout", "fields"),
    [
        ({"tp": 2, "ep": 2}, MLP_RECOMPUTE),
        ({"pp": 2, "vp": 2, "ep": 2}, {}),
        ({"pp": 2, "tp": 2, "etp": 1, "ep": 2}, {}),
        ({"pp": 2, "tp": 2, "etp": 1, "ep": 2}, FULL_RECOMPUTE | {"num_layers_in_last_pipeline_stage": 1}),
    ],
    ids=["expert tp", "virtual stages", "dense stage", "uneven stages"],
)
def test_gradients_and_log_are_those_of_stock_in_one_process(reference, layout, fields):
    folder, expected_gradients, expected_log = reference
    assert list(expected_log) == ["load_balancing_loss"]
    for gradients, log in run_on(4, _in_layout, folder, layout, fields):
        assert_near(gradients, expected_gradients)
        assert_near(log, expected_log)


def _logged_beside_a_dense_stage():
    """Layer 1 gets the tokens [a, a, a, b], split over two ranks. The log is asked as Megatron's training loop asks."""
    start(pp=2, tp=2, etp=1, ep=2)
    config = dense_config(num_layers=2, hidden_size=2, add_bias_linear=False)
    gpt = moefy_provider(dense_gpt, 2, 1, layers=[1], moe_router_pre_softmax=True)(config)
    if parallel_state.is_pipeline_last_stage():
        moe = gpt.decoder.layers[0].mlp
        moe.router.weight.data.copy_(torch.eye(2))
        moe(tensor([[A], [A], [A], [B]]).chunk(2)[parallel_state.get_tensor_model_parallel_rank()])
    log, names = {}, {"force_initialize": True, "track_names": ["load_balancing_loss"]}
    track_moe_metrics(1, 0, None, total_loss_dict=log, num_layers=2, moe_layer_freq=config.moe_layer_freq, **names)
    return float(log["load_balancing_loss"])


def test_a_dense_stage_logs_the_worked_balance_loss():
    assert_near(run_on(4, _logged_beside_a_dense_stage), [1.125] * 4)


class Tempered(moekit.Router):
    """A user's gate, with a parameter of its own."""

    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.sharpness = torch.nn.Parameter(torch.full([1], 2.0))

    def logits(self, tokens, padding=None):
        return super().logits(tokens, padding) * self.sharpness


def _with_own_gate(folder, layout):
    start(**layout)
    return _gradients_and_log(_upcycled(folder, {}, gate=Tempered, init="fresh", shared_expert_size=6))[0]


def test_a_users_gate_and_fresh_experts_train_as_in_one_process(reference):
    [expected] = run_on(1, _with_own_gate, reference[0], {})
    assert expected["decoder.layers.2.mlp.router.sharpness"].any()
    assert_near(run_on(4, _with_own_gate, reference[0], {"pp": 2, "tp": 2, "etp": 1, "ep": 2})[0], expected)


def _with_random_gate(folder, gate, fields):
    start(pp=2, tp=2, etp=1, ep=2)
    stages = _upcycled(folder, fields, gate=gate)
    pop_logged_losses()  # as a training loop may
    return _gradients_and_log(stages)


@pytest.mark.parametrize(
    ("gate", "own_losses"),
    [("noisy", ["importance_loss", "load_loss"]), ("switch", []), ("gshard", ["first_choice_loss"])],
)
def test_random_gates_route_the_same_in_a_recompute_and_log_by_name(reference, gate, own_losses):
    plain, recomputed = (run_on(4, _with_random_gate, reference[0], gate, fields) for fields in ({}, FULL_RECOMPUTE))
    gradients, log = plain[0]
    assert list(log) == ["load_balancing_loss", *own_losses]
    assert all(log.values())
    if own_losses:
        assert_near(log["load_balancing_loss"], sum(log[name] for name in own_losses))
    for other_gradients, other_log in recomputed:
        assert_near(other_gradients, gradients)
        assert_near(other_log, log)


def _resume(dense_folder, folder):
    def state_of(training, **options):
        model, metadata = training.gpt[0].sharded_state_dict(), {"distrib_optim_sharding_type": "dp_reshardable"}
        return {"model": model, "optimizer": training.optimizer.sharded_state_dict(model, metadata=metadata, **options)}

    def begin(seed, dense_folder):
        start(pp=2, tp=2, etp=1, ep=2, seed=seed)
        return Training(_upcycled(dense_folder, {}, gate="noisy", shared_expert_size=6), distributed_optimizer=True)

    def two_more_steps(training):
        start(pp=2, tp=2, etp=1, ep=2)  # for the same noise
        training.step(1)
        training.step(2)
        return whole(training.gpt)

    unbroken = begin(1, dense_folder)
    unbroken.step(0)
    dist_checkpointing.save(state_of(unbroken), folder)
    expected = two_more_steps(unbroken)

    resumed = begin(2, None)
    state = dist_checkpointing.load(state_of(resumed, is_loading=True), folder)
    resumed.gpt[0].load_state_dict(state["model"])
    resumed.optimizer.load_state_dict(state["optimizer"])
    assert_near(two_more_steps(resumed), expected)


def test_a_converted_model_resumes_with_its_optimizer(reference, tmp_path):
    run_on(4, _resume, reference[0], str(tmp_path))


def _without_second_mlp(config, vp_stage):
    """That is in the last rank's first virtual stage, while the first rank waits for it to tie the embeddings."""
    gpt = dense_gpt(config, vp_stage, tied=True)
    if gpt.decoder.layers[0].layer_number == 2:
        gpt.decoder.layers[0].mlp = IdentityOp()
    return gpt


def _already_moe(config, vp_stage):
    return dense_gpt(dense_config(num_moe_experts=4, moe_layer_freq=[0, 0, 0, 1]), vp_stage)


def _refusal(provider, fields, options):
    start(pp=2, vp=2, ep=2)
    config = dense_config(**fields)
    before = dict(vars(config))
    with pytest.raises(ValueError, match=r".") as error:
        build(moefy_provider(provider, **{"num_experts": 4} | options), config)
    assert vars(config) == before
    return str(error.value)


@pytest.mark.parametrize(
    ("provider", "fields", "options", "message"),
    [
        (dense_gpt, {}, {"layers": [4]}, "Layer index 4 is out of range"),
        (_without_second_mlp, {}, {}, "Layer 1 has no dense MLP"),
        (_already_moe, {}, {"layers": [3]}, "has MoE layers"),
        (torch.nn.Identity, {}, {}, "no dense MLP"),
        (dense_gpt, {}, {"num_experts": 3}, "not divisible by the 2 expert-parallel ranks"),
        (dense_gpt, {}, {"layers": [3], "expert_model_parallel_size": 1}, "has 2 ranks"),
        (dense_gpt, {"moe_router_topk": 3}, {}, "moe_router_topk=3, but 2 follows from top_k"),
        (dense_gpt, {}, {"hidden_size": 8}, "hidden_size is neither an MoE field"),
        (dense_gpt, {}, {"dense_checkpoint": "nowhere"}, "nowhere is no Megatron checkpoint"),
    ],
)
def test_bad_input_is_an_error_on_every_rank_and_leaves_the_config(provider, fields, options, message):
    for error in run_on(4, _refusal, provider, fields, options):
        assert re.search(message, error), error
