import { setTimeout as sleep } from 'node:timers/promises'
import { createKeys, type KeyInfo, type Keys, openStore } from 'unavez'
import { auditEvents, auditLedger, bookAt, type Partner } from '../../harness/payments.js'
import { until } from '../../harness/processes.js'
import { compare, type Operation } from './load.js'
import type { Aftermath } from './loss.js'
import { faultIn } from './payins.js'

export interface Outcome {
  readonly counts: Record<string, number>
  readonly problems: Record<string, readonly string[]>
}

/** What a run leaves behind. */
export interface Scene {
  /** Those that the store has not forgotten. */
  readonly operations: readonly Operation[]
  readonly storeUrls: readonly string[]
  readonly ledgerAt: string
  readonly providerUrl: string
  readonly partners: ReadonlyMap<string, Partner>
  readonly aftermath: Aftermath | undefined
}

/** A refused webhook waits twice as long each time, so the last few are slow. */
const PATIENCE_MS = 150_000
const PAGE = 1000

export function deliveriesTo(partners: Scene['partners']): number {
  return [...partners.values()].reduce((sum, { received }) => sum + received.length, 0)
}

/** Lets the background work end, and then compares the answers, the book, the ledger, the events and the keys. */
export async function audit(scene: Scene): Promise<Outcome> {
  const { operations, partners, aftermath } = scene
  const stores = await Promise.all(
    scene.storeUrls.map((url) => until('the store opens', () => openStore(url), PATIENCE_MS)),
  )
  const allKeys = stores.map((store) => createKeys({ store }))
  // After a loss, a late result may find a record that has gone on without it, and only a person can settle that.
  const needsPerson = ({ cause }: KeyInfo): boolean => aftermath !== undefined && cause === 'contradiction'
  const held = async (): Promise<string[]> =>
    (await openKeys(allKeys))
      .filter((key) => !needsPerson(key))
      .map(({ key, state, cause }) => `${key} is ${state} (${cause})`)

  async function look() {
    const book = await bookAt(scene.providerUrl)
    const { problems: ledger, payments } = await auditLedger(scene.ledgerAt, book)
    // A store that has forgotten a step may send its order again, which only a person can put right.
    const unsettled = {
      ledger: aftermath ? [] : ledger,
      events: auditEvents(payments, partners),
      openKeys: await held(),
    }
    return { book, ledger, unsettled }
  }

  // A long run leaves a backlog of webhooks, which gets its time for as long as it is moving.
  let [deliveries, movedAt] = [0, performance.now()]
  function isOverdue(): boolean {
    if (deliveriesTo(partners) > deliveries) [deliveries, movedAt] = [deliveriesTo(partners), performance.now()]
    return performance.now() - movedAt > PATIENCE_MS
  }
  let seen: Awaited<ReturnType<typeof look>>
  do {
    // Reading the whole ledger is costly, so it waits until no key is open.
    do await sleep(500)
    while (!isOverdue() && (await held().catch(() => ['unread'])).length > 0)
    seen = await until('the ledger and the keys are read', look, PATIENCE_MS)
  } while (Object.values(seen.unsettled).flat().length > 0 && !isOverdue())

  const losses = aftermath && {
    'keys forgotten': aftermath.forgotten.size,
    'of those paid again after the acceptance': compare([...aftermath.forgotten], seen.book).paidTwice.length,
    'keys left to a person': (await openKeys(allKeys)).filter(needsPerson).length,
    'ledger lines left to a person': seen.ledger.length,
  }
  const { counts: stored, wrongEnding } = await readOperations(allKeys, operations)
  const counts = { ...stored, deliveries: deliveriesTo(partners), ...losses }
  await Promise.all(stores.map((store) => store.close()))
  return {
    counts,
    problems: { ...compare(operations, seen.book), wrongEnding, ...aftermath?.problems, ...seen.unsettled },
  }
}

async function openKeys(allKeys: readonly Keys[]): Promise<KeyInfo[]> {
  const pages = allKeys.flatMap((keys) =>
    (['running', 'unknown', 'paused', 'waiting'] as const).map((state) => keys.list({ state })),
  )
  return (await Promise.all(pages)).flatMap((page) => page.keys)
}

/**
 * Counts the keys that have a `pay` operation, and checks those of the pay-ins that wait. A completed one has three
 * steps or more. A webhook's delivery has steps too, and is left out.
 */
async function readOperations(
  allKeys: readonly Keys[],
  operations: readonly Operation[],
): Promise<{ counts: Record<string, number>; wrongEnding: string[] }> {
  const payins = new Map(operations.filter(({ sequel }) => sequel).map((one) => [one.order.reference, one]))
  const marks: Record<string, (key: KeyInfo) => boolean> = {
    'with steps': ({ state }) => state === 'completed' || state === 'cancelled',
    'of those interrupted': ({ history }) => history.some(({ type }) => type !== 'cancel'),
    'with a wait': ({ steps }) => steps.some(({ kind }) => kind === 'signal'),
    'woken by a signal': ({ signals }) => signals.some(({ fate }) => fate === 'taken'),
    cancelled: ({ state }) => state === 'cancelled',
    'of those by an operator': ({ key }) => payins.get(key)?.wasCancelled === true,
  }
  const counts = Object.fromEntries(Object.keys(marks).map((name) => [name, 0]))
  const [seen, wrongEnding] = [new Set<string>(), [] as string[]]
  for (const keys of allKeys) {
    let after: string | undefined
    do {
      const page = await until('the keys are listed', () => keys.list({ after, limit: PAGE }), PATIENCE_MS)
      for (const key of page.keys) {
        if (key.definition?.name !== 'pay' || key.state === 'released' || seen.has(key.key)) continue
        seen.add(key.key)
        for (const [name, has] of Object.entries(marks)) if (has(key)) counts[name] = (counts[name] ?? 0) + 1
        const payin = payins.get(key.key)
        const fault = payin && faultIn(key, payin)
        if (fault) wrongEnding.push(fault)
      }
      after = page.next
    } while (after !== undefined)
  }
  for (const key of payins.keys()) if (!seen.has(key)) wrongEnding.push(`${key} has no key`)
  return { counts, wrongEnding }
}
