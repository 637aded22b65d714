from policyhead._cli import main

raise SystemExit(main())
