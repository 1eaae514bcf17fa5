"""Ready-made stages. They are listed in `__init__.pyi`, and a name's module is imported when the name is first used."""

import lazy_loader

from curator_exec_stages import _stored_names  # noqa: F401 (it registers them)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
