"""The datatypes that come with relflow. Use them through it, as `rf.Number`; each loads when it is first named."""

__all__: list[str] = []
