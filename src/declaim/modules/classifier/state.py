"""A classifier as JSON data, which saved state and program files share."""

import base64
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Literal, cast

from pydantic import BaseModel, ConfigDict, Field

from declaim.core.errors import DataError
from declaim.modules.classifier.classifier import Classifier
from declaim.modules.classifier.encoding import ClassCodec
from declaim.modules.classifier.vote import NearestVote
from declaim.signatures import fields

if TYPE_CHECKING:
    from declaim.embeddings.embedder import Embedder, EmbedderLike
    from declaim.modules.classifier.features import Matrix
    from declaim.modules.classifier.regression import KernelRegression

MATRIX_DTYPE = "<f2"


class EmbedderSpec(BaseModel):
    """The name of an embedding model or function."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    api_base: str | None = None
    options: dict[str, object] | None = None
    function: str | None = None


class ClassifierSpec(BaseModel):
    """A classifier that answers instead of the model. Matrices are base64 of little-endian float16, one row a text."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    method: Literal["vote", "regression"]
    min_confidence: float = Field(ge=0, le=1)
    min_similarity: float
    constant_inputs: dict[str, str] | None = None
    embedder: EmbedderSpec | None = None
    logit_scale: Annotated[float, Field(gt=0, le=1000)] | None = None
    classes: list[str] = Field(min_length=2)
    texts: list[str] = Field(min_length=2)
    class_indexes: list[int] | None = None
    vectors: str | None = None
    weights: str | None = None


def dump_classifier(classifier: Classifier) -> dict[str, object]:
    """Return `classifier` as the data of a `ClassifierSpec`."""
    estimator = classifier.estimator
    data: dict[str, object] = {
        "min_confidence": classifier.min_confidence,
        "min_similarity": classifier.min_similarity,
        "classes": list(classifier.classes),
        "texts": list(estimator.texts),
    }
    if classifier.constant_inputs:
        data["constant_inputs"] = dict(classifier.constant_inputs)
    if isinstance(estimator, NearestVote):
        data |= {"method": "vote", "class_indexes": list(estimator.class_indexes)}
    else:
        regression = cast("KernelRegression", estimator)
        data |= {"method": "regression", "logit_scale": regression.logit_scale}
        data["weights"] = _encode_matrix(regression.weights)
        if regression.embedder:
            data |= {"embedder": regression.embedder.dump_reference(), "vectors": _encode_matrix(regression.vectors)}
    return {name: data[name] for name in ClassifierSpec.model_fields if name in data}


def get_classifier_embedder(classifier: Classifier | None) -> Embedder | None:
    """Return the embedder of `classifier`, if it has one."""
    return getattr(classifier.estimator, "embedder", None) if classifier else None


def load_classifier(
    spec: ClassifierSpec,
    output_fields: Mapping[str, fields.Field],
    embedder: EmbedderLike | None,
    *,
    allow_remote: bool = False,
) -> Classifier:
    """Validate `spec` and return its classifier. Raises `DataError`.

    Args:
        spec: The saved classifier.
        output_fields: The predictor's output fields.
        embedder: The embedder that the user supplied. A saved function or hosted model needs one.
        allow_remote: Whether a hosted embedder may be created from `spec` alone.
    """
    codec = ClassCodec(output_fields)
    for encoded_class in spec.classes:
        if codec.decode_class(encoded_class) is None:
            raise DataError(
                f"The classifier has the class {encoded_class!r:.200}, which is not one valid label for each "
                f"output ({', '.join(output_fields)})."
            )
    estimator = _load_vote(spec) if spec.method == "vote" else _load_regression(spec, embedder, allow_remote)
    return Classifier(
        estimator,
        tuple(spec.classes),
        spec.min_confidence,
        spec.min_similarity,
        constant_inputs=spec.constant_inputs or {},
    )


def _load_vote(spec: ClassifierSpec) -> NearestVote:
    class_indexes = spec.class_indexes or []
    class_count = len(spec.classes)
    if len(class_indexes) != len(spec.texts) or not all(0 <= index < class_count for index in class_indexes):
        raise DataError(
            f"The classifier is corrupt: `class_indexes` must have an integer from 0 to {class_count - 1} for each "
            f"of its {len(spec.texts)} texts."
        )
    return NearestVote(spec.texts, class_indexes, class_count)


def _load_regression(spec: ClassifierSpec, supplied: EmbedderLike | None, allow_remote: bool) -> KernelRegression:
    from declaim.modules.classifier.regression import KernelRegression

    weights = _decode_matrix("weights", spec.weights, len(spec.texts))
    vectors = _decode_matrix("vectors", spec.vectors, len(spec.texts))
    if weights.shape[1] != len(spec.classes):
        raise DataError(
            f"The classifier is corrupt: `weights` has {weights.shape[1]} columns for {len(spec.classes)} classes."
        )
    if spec.logit_scale is None or (spec.embedder is None) != (vectors.size == 0):
        raise DataError(
            "The classifier is corrupt: a regression needs `logit_scale`, and both or neither of `embedder` and "
            "`vectors`."
        )
    embedder = None
    if spec.embedder is not None:
        from declaim.embeddings.embedder import coerce_embedder, load_embedder_reference

        current = None if supplied is None else coerce_embedder(supplied)
        reference = spec.embedder.model_dump(exclude_none=True)
        embedder = load_embedder_reference(reference, current=current, allow_remote=allow_remote)
    return KernelRegression(spec.texts, vectors, weights, spec.logit_scale, embedder)


def _encode_matrix(matrix: Matrix) -> str:
    return base64.b64encode(matrix.astype(MATRIX_DTYPE).tobytes()).decode()


def _decode_matrix(name: str, encoded: str | None, row_count: int) -> Matrix:
    import numpy as np

    requirement = f"The classifier is corrupt: `{name}` must be base64 of {row_count} rows of finite float16 values"
    try:
        values = np.frombuffer(base64.b64decode(encoded or "", validate=True), MATRIX_DTYPE)
        matrix = values.reshape(row_count, len(values) // row_count).astype(np.float32)
    except ValueError as error:
        raise DataError(f"{requirement} ({error}).") from None
    if not np.isfinite(matrix).all():
        raise DataError(f"{requirement}.")
    return matrix
