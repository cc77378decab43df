"""Which methods answer a request for one forest, and the building and keeping of their layouts.

``_choose.plan`` turns a ``Request`` into a ``Plan``, which is plain data and can be printed.
``_build.lay_out_part`` turns one part of a plan into the arrays that the engines read. A
``Planner`` does both on demand, and keeps the results.
"""
