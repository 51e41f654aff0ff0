from .arrays import digits
from .collection import Collection


def find_collection(source: str, labelled: bool) -> Collection:
    from ..errors import PipelineError

    if source != "digits":
        raise PipelineError(f"data.source {source} is not known.")
    return digits()
