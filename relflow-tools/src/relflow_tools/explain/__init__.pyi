from .effects import Effect as Effect
from .effects import Explanation as Explanation
from .effects import explain as explain
