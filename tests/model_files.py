from shared.errors import FatalError
from shared.models.files import scan_models_dir


def read_models_dir(folder):
    """Raises FatalError for the first file that has a mistake."""
    models, problems = scan_models_dir(folder)
    if problems:
        raise FatalError(next(iter(problems.values())))
    return models
