// The admin port in your own service. First run: npx unavez store init --store sqlite:keys.db
import { createGuard, openStore } from 'unavez'
import { startAdmin } from 'unavez/operator'

const store = await openStore('sqlite:keys.db')
const guard = createGuard({ store })
const admin = await startAdmin({ store, watch: [guard], port: 0, token: process.env.UNAVEZ_ADMIN_TOKEN })
console.log((await fetch(`${admin.url}/readyz`)).status) // 200
await admin.close()
