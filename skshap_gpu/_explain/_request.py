"""Makes the request for a model, or says why the model cannot give those values."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Indices
from skshap_gpu._forest._links import IDENTITY
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Member
from skshap_gpu._models._refusals import RequestError, check_joint_groups, check_takes_background
from skshap_gpu._planning._request import Request
from skshap_gpu._types import LinkMethod

BANZHAF = 0.5
_PASS_A_BACKGROUND = "Pass a table, or a number of rows such as background=100."
_LINKED_STACK = (
    "This stack reads a member's prediction through a link, as it does a booster's probability, so "
    "its values need"
)


def check_units(ensemble: Ensemble, model_output: str, classes: Any) -> bool:
    """Raises unless the model predicts in these units. Returns whether a final link applies."""
    if model_output == "response" and classes is not None:
        raise ValueError(
            'model_output="response" is for the predict of a regressor, and this model is a '
            'classifier. Use model_output="probability".'
        )
    if model_output != "raw":
        _check_links(ensemble, f'model_output="{model_output}"', model_output == "probability")
        return any(link.stages for link in ensemble.final_links)
    if ensemble.why_no_raw_output:
        units = "probability" if ensemble.gives_probabilities else "response"
        check_takes_background(
            ensemble, f"{ensemble.why_no_raw_output}, so its values need a background, which"
        )
        raise RequestError(
            f"{ensemble.why_no_raw_output}, so it has no raw output. Set "
            f'model_output="{units}" with a background, or explain its members one by one.'
        )
    return False


def make_request(
    model: FittedModel,
    outputs: Indices,
    background: Table | None,
    attribution: str,
    model_output: str,
    link_method: LinkMethod,
) -> Request:
    ensemble, wanted = model.ensemble, f'model_output="{model_output}"'
    is_linked = check_units(ensemble, model_output, model.classes)
    if is_linked or model_output == "probability":
        check_takes_background(ensemble, f"{wanted} needs a background, which")
        if background is None:
            raise RequestError(f"{wanted} needs a background. {_PASS_A_BACKGROUND}")
    if ensemble.combiner is not None:
        check_takes_background(ensemble, f"{_LINKED_STACK} a background, which")
        if background is None:
            raise RequestError(f"{_LINKED_STACK} a background. {_PASS_A_BACKGROUND}")
        # Rescaling follows one link, and no peer has a rule for two that it could agree with.
        link_method = "auto" if link_method == "rescale" else link_method
    presence = BANZHAF if attribution == "banzhaf" else None
    if presence and is_linked and link_method == "rescale":
        raise RequestError(
            f"{wanted} rescales values that add up, and Banzhaf values do not. Use "
            'link_method="auto", attribution="shapley" or model_output="raw".'
        )
    if background is not None:
        check_takes_background(ensemble, "A background")
    elif not all(member.forest.has_cover for member in ensemble.members):
        raise RequestError(
            "This model does not record how many rows reached each node, which path-dependent "
            "values need. Pass a background, such as 100 typical rows. ONNX never records it, and "
            "XGBoost before 3.2 does not for trees with several outputs. In a dict of trees, each "
            "split's node_sample_weight must be the sum of its children's."
        )
    values = None if background is None else _background_values(ensemble, background)
    return Request(
        outputs, values, presence, is_linked, has_offset=model.has_offset, link_method=link_method
    )


def loss_request(ensemble: Ensemble, request: Request, is_classifier: bool) -> Request:
    _check_links(ensemble, "loss_values", is_classifier)
    if request.background is None:
        check_takes_background(ensemble, "loss_values needs a background, which")
        raise RequestError(f"loss_values needs a background. {_PASS_A_BACKGROUND}")
    if request.presence and request.link_method == "rescale":
        raise RequestError(
            "loss_values rescales values that add up, and Banzhaf values do not. Use "
            'link_method="auto" or attribution="shapley".'
        )
    if request.has_offset:
        raise RequestError(
            "This model takes an offset, so its loss depends on each row's, which loss_values is "
            "not given. To explain the error per unit of exposure, fit another transformer on a "
            "model that was trained on y / exposure, with the exposure as sample_weight."
        )
    loss: Any = "log" if is_classifier else "squared"
    return replace(request, outputs=np.zeros(1, np.int64), is_linked=True, loss=loss)


def _check_links(ensemble: Ensemble, wanted: str, needs_probabilities: bool) -> None:
    for link in ensemble.final_links:
        if needs_probabilities and not link.gives_probabilities:
            other = '"raw"' if link.stages is None or link == IDENTITY else '"response" or "raw"'
            raise RequestError(
                f"{wanted} needs a classifier whose link gives probabilities, but this model's "
                f'link is "{link.name}". Explain its output, with model_output={other}.'
            )
        if link.stages is None:
            raise RequestError(
                f'{wanted} cannot follow this model\'s link, "{link.name}". Explain its raw '
                'output, with model_output="raw".'
            )


def joint_players(member: Member, groups: Indices) -> Indices:
    """Returns, for each feature of a member's forest, the feature credited for its whole group.

    ``groups`` has the group of each column of the member's table.
    """
    check_joint_groups(member, groups)
    groups = np.pad(groups, (0, member.forest.n_features - len(groups)))
    for player, columns in member.shared_credit.items():
        groups[player] = groups[columns[0]]
    first_credited = np.zeros(groups.max() + 1, np.int64)
    first_credited[groups[member.credited[::-1]]] = member.credited[::-1]
    return first_credited[groups[member.forest.player_of]]


def _background_values(ensemble: Ensemble, background: Table) -> NDArray[Any]:
    try:
        return ensemble.used_values(background)
    except (TypeError, ValueError) as error:
        cause = f"The model cannot read the background. {error}"
        if background.header is None and ensemble.has_steps:
            cause += " If the pipeline picks columns by name, pass the background as a frame."
        raise (TypeError if isinstance(error, TypeError) else ValueError)(cause) from error
