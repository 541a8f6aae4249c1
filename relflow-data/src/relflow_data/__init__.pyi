from .dialect import Dialect as Dialect
from .opener import open_table as open_table
from .opener import read_table as read_table
from .roles import Roles as Roles
from .source import Source as Source
