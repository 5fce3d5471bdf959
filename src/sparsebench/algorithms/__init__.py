"""Makes the built-in method files importable. In a checkout they are in the top-level `algorithms/` directory."""

from sparsebench.files import get_resource_directory

__path__.append(str(get_resource_directory("algorithms")))
