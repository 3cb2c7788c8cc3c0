"""What a build is made from (its recipe), and what it will hold (its layout and sizes)."""
