/** The operations of the parts `waiting` and `batch`. */
import { appendFileSync, readFileSync } from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'
import { createOnce, type Once, type OnceOptions, type Store } from '../dist/index.js'
import { TENANT } from './payment.js'

const logger = { info() {}, warn() {}, error: console.error }
const QUEUED_STEP_MS = 20

export function serviceOn(store: Store, options: Omit<OnceOptions, 'store'> = {}): Once {
  return createOnce({ store, tenant: TENANT, name: 'bench', reconcile: async () => undefined, logger, ...options })
}

/** An order that does not wait for its payer takes a little time instead, so that many of them make a backlog. */
export function checkoutOn(once: Once, onResumed: (key: string) => void = () => {}) {
  return once.define('checkout', async ({ waits }: { waits: boolean }, { key, step, waitFor }) => {
    await step('charge', () => (waits ? undefined : sleep(QUEUED_STEP_MS)), { undo: () => {} })
    if (!waits) return
    await waitFor('result', { timeout: '60d' })
    await step('transfer', () => onResumed(key))
  })
}

/** The provider is a file with a line for each payment. It does not deduplicate. */
export function payrollOn(once: Once, file: string) {
  const pay = once.define(
    'pay',
    (amount: number, { key, step }) =>
      step('send', () => appendFileSync(file, `${key} ${amount}\n`), {
        reconcile: () =>
          readFileSync(file, 'utf8').includes(`${key} `)
            ? { outcome: 'executed', value: undefined }
            : { outcome: 'not-executed' },
      }),
    { timeout: '2s', grace: 0, backoff: '200ms', maxBackoff: '200ms' },
  )
  return once.define('payroll', async (count: number, { key, each }) => {
    const items = Array.from({ length: count }, (_, at) => ({ key: `${key}-${at}`, input: 125_000 }))
    return (await each('pay all', pay, items)).filter(({ state }) => state === 'completed').length
  })
}
