from .run import fit as fit
