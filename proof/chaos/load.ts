import { setTimeout as sleep } from 'node:timers/promises'
import type { Order } from '../../apps/payments/bodies.js'
import type { Ending, PaymentsClient } from '../../apps/payments/client.js'
import type { PaymentType } from '../../apps/payments/tables.js'
import type { BookLine } from '../../harness/payments.js'
import type { Random } from '../../harness/random.js'

export interface Operation {
  readonly type: PaymentType
  readonly order: Order & { readonly reference: string }
  readonly client: PaymentsClient
  readonly tenant: string
  /** What follows once a pay-in waits for its payer. */
  readonly sequel?: 'pay' | 'cancel' | 'expire'
  /** The store has acknowledged an operator's cancel. */
  wasCancelled?: boolean
  /** The first ending that said what became of it. */
  ending?: Ending
  /** What a retry got when all was over. */
  lastWord?: Ending
  /** Why it last had to be tried again. */
  trouble?: string | undefined
}

/** How hard the callers press. */
export interface Pressure {
  readonly callers: number
  /** When a caller gives up on one request, and sends another. */
  readonly attemptTimeoutMs: number
}

export const USUAL_PRESSURE: Pressure = { callers: 64, attemptTimeoutMs: 3000 }

/** What a source of operations gives while it holds the next one back. */
export const NOT_YET = Symbol('not yet')

export type Caller = Pick<Operation, 'client' | 'tenant'>

const SHARE_THAT_WAITS = 0.08

/** Mostly payments that succeed, some that wait, and some for each way in which the sandbox can misbehave. */
export function newOperation(
  random: Random,
  number: number,
  callers: readonly Caller[],
  chargeShare: number,
): Operation {
  const steering = random.chance(0.03) ? random.pick([400, 500, 500, 503, 504, 202]) : undefined
  const [caller, reference] = [random.pick(callers), `order-${number}`]
  const amount = random.between(1, 200)
  if (random.chance(SHARE_THAT_WAITS)) {
    const sequel = random.pick(['pay', 'cancel', 'expire'] as const)
    return { type: 'PAYIN_PUSH', ...caller, sequel, order: { reference, amount, phoneNumber: '3000000001' } }
  }
  if (random.chance(chargeShare))
    return { type: 'CHARGE', ...caller, order: { reference, amount: steering ?? amount, currency: 'usd' } }
  const type = steering === 500 && random.chance(0.5) ? 'PAYIN_PUSH' : 'PAYOUT'
  return { type, ...caller, order: { reference, amount, phoneNumber: `3000000${steering ?? '001'}` } }
}

/** Undefined if it is still unknown, or the service refused for now. */
export async function ask(operation: Operation): Promise<Ending | undefined> {
  const { client, type, order } = operation
  try {
    const ending = await client.create(type, order, { idempotencyKey: order.reference })
    operation.trouble = ending.status < 500 ? undefined : JSON.stringify(ending)
    return operation.trouble ? undefined : ending
  } catch (error) {
    const { response, cause } = error as { response?: Response; cause?: unknown }
    operation.trouble = response ? `${response.status} ${await response.text().catch(String)}` : `${cause ?? error}`
    return undefined
  }
}

/**
 * Calls `visit` for each, from many callers at once. One that returns false comes round again, after a pause.
 * Fewer callers send while answers are slow, or on a busy machine the retries would crowd out all else.
 */
export async function drive(
  operations: Iterable<Operation | typeof NOT_YET>,
  visit: (operation: Operation) => Promise<boolean>,
  { callers, attemptTimeoutMs } = USUAL_PRESSURE,
): Promise<void> {
  const fresh = operations[Symbol.iterator]()
  const later: { operation: Operation; at: number }[] = []
  let isExhausted = false
  let active = callers / 2

  function next(): Operation | undefined {
    if (later[0] && later[0].at <= performance.now()) return later.shift()?.operation
    const { done, value } = fresh.next()
    if (done) isExhausted = true
    return value === NOT_YET ? undefined : value
  }

  async function caller(index: number): Promise<void> {
    while (!isExhausted || later.length > 0) {
      const operation = index < active || isExhausted ? next() : undefined
      if (!operation) {
        await sleep(200)
        continue
      }
      const startedAt = performance.now()
      if (!(await visit(operation))) later.push({ operation, at: performance.now() + 2000 })
      // This settles where one visit in six is slow. The faults alone make far fewer so.
      const isSlow = performance.now() - startedAt > attemptTimeoutMs / 2
      active = isSlow ? Math.max(active - 0.5, callers / 8) : Math.min(active + 0.1, callers)
    }
  }
  await Promise.all(Array.from({ length: callers }, (_, index) => caller(index)))
}

/** What callers were told, against what the provider did. */
export function compare(
  operations: readonly Operation[],
  book: readonly BookLine[],
): Record<'paidTwice' | 'wrongAnswer' | 'changedAnswer', string[]> {
  const paid = new Map<string, number>()
  for (const line of book) if (line.paid) paid.set(line.reference, (paid.get(line.reference) ?? 0) + 1)
  const gist = (ending: Ending | undefined): string =>
    ending?.ending === 'answer'
      ? `${ending.payment.status} ${ending.payment.id}`
      : `${ending?.code} ${ending?.payment?.id}`
  // A pay-in that was waiting is the same payment later, and then says how it ended.
  const wasWaiting = ({ ending }: Operation): boolean => ending?.payment?.status === 'PENDING'
  const isSame = (one: Operation): boolean =>
    wasWaiting(one) ? one.ending?.payment?.id === one.lastWord?.payment?.id : gist(one.ending) === gist(one.lastWord)
  const where = (test: (operation: Operation, times: number) => boolean): string[] =>
    operations
      .filter((one) => test(one, paid.get(one.order.reference) ?? 0))
      .map((one) => `${one.order.reference}: ${gist(one.ending)}, then ${gist(one.lastWord)}`)
  return {
    paidTwice: where((_, times) => times > 1),
    wrongAnswer: where(
      (one, times) => ((wasWaiting(one) ? one.lastWord : one.ending)?.ending === 'answer') !== times > 0,
    ),
    // A 422 frees its key, so the retry is a new run, which a fault may leave FAILED. Every other ending is final.
    changedAnswer: where((one) => one.ending?.status !== 422 && !isSame(one)),
  }
}
