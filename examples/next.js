// One guarded route in Next.js. First run: npx unavez store init --store sqlite:keys.db
import { createGuard, openStore } from 'unavez'
import { idempotent } from 'unavez/fetch'

const guard = createGuard({ store: () => openStore('sqlite:keys.db') })
const merchants = new Map([['Bearer demo', 'merchant-1']])
const tenant = (request) => merchants.get(request.headers.get('authorization'))

export const POST = idempotent(guard, { tenant }, (request) =>
  Response.json({ id: guard.operationOf(request).id }, { status: 201 }),
)
