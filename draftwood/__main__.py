import sys

from draftwood.launch.cli import main

sys.exit(main())
