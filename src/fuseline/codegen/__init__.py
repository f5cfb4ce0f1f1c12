"""Writing vector code as LLVM IR, and turning that into machine code. Nothing here knows a particular kernel."""
