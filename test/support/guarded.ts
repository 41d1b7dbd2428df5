import { onTestFinished } from 'vitest'
import { idempotent } from '../../src/adapters/fetch.js'
import { isNoteTenant } from '../../src/engine/storage/notes.js'
import { createGuard, createKeys, openMemory } from '../../src/index.js'
import { silent } from './http.js'

/** A guard around `handler`, on a store whose clock the test moves. */
export function guarded(
  options = {},
  handler = (_operation, runs) => Response.json({ id: runs.length }, { status: 201 }),
  route = {},
  // A concurrent test has to pass its own context.
  context = { onTestFinished },
) {
  const clock = { ahead: 0 }
  const store = options.store ?? openMemory({ now: () => Date.now() + clock.ahead })
  const guard = createGuard({ logger: silent, ...options, store })
  const events = []
  const runs = []
  guard.subscribe((event) => events.push(event))
  context.onTestFinished(() => void guard.close())
  const handle = idempotent(
    guard,
    { tenant: (request) => request.headers.get('tenant') ?? 'shop', ...route },
    (request) => {
      runs.push(guard.operationOf(request).id)
      return handler(guard.operationOf(request), runs, request)
    },
  )
  const header = options.profile === 'colombia' ? 'x-idempotency-key' : 'idempotency-key'
  async function send(key, body = '{"amount":100}', headers = {}, path = '/pay') {
    const all = { ...(key !== undefined && { [header]: key }), ...headers }
    const response = await handle(new Request(`http://api.test${path}`, { method: 'POST', headers: all, body }))
    const text = await response.text()
    const json = text.startsWith('{') ? JSON.parse(text) : undefined
    return {
      status: response.status,
      headers: response.headers,
      text,
      json,
      code: json?.code ?? json?.error?.code,
      replayed: response.headers.has('idempotent-replayed'),
    }
  }
  const keys = createKeys({ store, secrets: options.secrets, logger: silent })
  return { guard, store, clock, events, runs, send, keys, info: (key, tenant = 'shop') => keys.get({ tenant, key }) }
}

/** The store, with each call about a key passed through `intercept(name, perform, row)`. Notes pass it by. */
export function intercepted(store, intercept) {
  const through = (name) => (row, expected) =>
    isNoteTenant(row.tenant) ? store[name](row, expected) : intercept(name, () => store[name](row, expected), row)
  return { ...store, insert: through('insert'), swap: through('swap'), get: through('get') }
}
