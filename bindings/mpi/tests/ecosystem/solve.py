"""Solves a tridiagonal system whose solution is known, with hypre and then with MUMPS."""

from petsc4py import PETSc

ROWS = 20_000

matrix = PETSc.Mat().createAIJ([ROWS, ROWS], nnz=(3, 2))
own_rows = range(*matrix.getOwnershipRange())
for row in own_rows:
    for column in range(max(row - 1, 0), min(row + 2, ROWS)):
        matrix[row, column] = 2.5 if column == row else -1
matrix.assemble()

known, right_side = matrix.createVecs()
known.array[:] = [row % 17 for row in own_rows]
matrix.mult(known, right_side)

for package, method, preconditioner in [("hypre", "gmres", "hypre"), ("mumps", "preonly", "lu")]:
    solver = PETSc.KSP().create()
    solver.setOperators(matrix)
    solver.setType(method)
    solver.setTolerances(rtol=1e-13)
    solver.pc.setType(preconditioner)
    if preconditioner == "lu":
        solver.pc.setFactorSolverType(package)
    found = known.duplicate()
    solver.solve(right_side, found)
    error = (found - known).norm(PETSc.NormType.INFINITY)
    assert error < 1e-8, error
    PETSc.Sys.Print(f"{package} solved it on {matrix.comm.size} ranks")

# PETSc writes and reads a vector through MPI's file calls.
for mode, vector, transfer in [("w", known, PETSc.Vec.view), ("r", found, PETSc.Vec.load)]:
    viewer = PETSc.Viewer().createMPIIO("vector", mode)
    transfer(vector, viewer)
    viewer.destroy()
assert found.equal(known)
PETSc.Sys.Print("the file held the vector")
