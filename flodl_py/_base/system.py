"""Whether Linux's own calls are at hand. Each use has a fallback, which is meant for macOS."""

import sys

IS_LINUX = sys.platform == "linux"
