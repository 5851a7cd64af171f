"""The planner, which runs on the host, and the records and readers that it shares with the guest.

The guest's zip holds this package, so what the guest imports of it may use only Python 3.8's
library and the packages that container/guest_archive.py lists.
"""
