"""Write the demo's data, every sum of two numbers from 1 to 30: `python examples/make_sums.py > examples/sums.csv`."""

print("question,solution")
for a in range(1, 31):
    for b in range(1, 31):
        print(f"What is {a} + {b}?,{a + b}")
