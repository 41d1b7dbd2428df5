/**
 * The one migration of a store that version 0.1.0 or 0.2.0 used. It runs as the store is opened, once its schema is
 * today's, and nothing is served until it has ended:
 *
 * 1. The state row is written in today's form, which shuts out 0.2.0. It says that the store is being upgraded.
 * 2. Each record of 0.1.0 is rewritten, a page at a time. So is each held or contradicted one of 0.2.0.
 * 3. The state row says that the upgrade has ended.
 *
 * Each step can be repeated, so any process may be killed in it, and several may be at it together.
 */
import { setTimeout as sleep } from 'node:timers/promises'
import { defaultLogger } from '../engine/events.js'
import { CONTRADICTED } from '../engine/storage/filing.js'
import { decodeNote, encodeNote, noteTenant } from '../engine/storage/notes.js'
import type { KeyId, Row } from '../engine/storage/store.js'
import type { Driver } from '../stores/kit/driver.js'
import { assertMayUpgrade, type OpenOptions } from '../stores/kit/opening.js'
import { NEVER, OWN_TENANT } from '../stores/kit/own-rows.js'
import { newestState, readStateRows } from '../stores/kit/state.js'
import { StateRaceError, Unwatched } from '../stores/kit/unwatched.js'
import { UPGRADED_NOTE } from './gateway-survey.js'
import { needsRewrite, rewritten } from './rows.js'

/** Version 0.2.0 filed the closed keys of 0.1.0 in the background, and noted here when it had done so. */
const FILING_NOTE = { tenant: noteTenant('filing'), key: 'look-ups' }
const PROGRESS_NOTE = { tenant: OWN_TENANT, key: 'upgrade' }
const REPORT_EVERY_MS = 2000
const CONTENTION_WAIT_MS = 30_000

/** How far the pass has come: its cursor, and the number of keys before that. */
interface Progress {
  readonly after?: string | undefined
  readonly keys: number
}

/** What a kind of store adds to the migration. */
export interface OwnSteps {
  /** Runs once 0.2.0 is shut out. True if every key must be read, whatever that version had filed. */
  afterFence(): Promise<boolean>
  beforeRewrite(rows: readonly Row[]): Promise<void>
  afterPass(): Promise<void>
  /** False if a cursor may miss rows once its server has restarted. A pass that was cut short then reads from the start. */
  readonly cursorsLast: boolean
}

/** It only reads the state of a store that needs no upgrade. */
export async function migrateStore(driver: Driver, options: OpenOptions, steps?: OwnSteps): Promise<void> {
  if (!newestState(await readStateRows(driver))?.isUpgrading) return
  assertMayUpgrade(options)
  // The default logger shows nothing below a warning.
  const { logger = defaultLogger } = options
  const report = (message: string): void => logger.warn({ upgrade: true }, `Upgrading the store: ${message}`)
  const store = new Unwatched(driver)
  // A store that has lost a part of itself must still open, so that a person can accept the loss.
  const evenIfPartlyEmptied = true
  const fenced = await despiteOthers(driver, () =>
    store.changeState((state) => (state.isUpgrading ? {} : undefined), evenIfPartlyEmptied),
  )
  if (!fenced.isUpgrading) return
  const mustReadAll = await steps?.afterFence()
  report('older versions can no longer use it')
  const isFiled = !mustReadAll && (await readNote<{ isDone?: boolean }>(store, FILING_NOTE))?.isDone === true
  const keys = await despiteOthers(driver, () => rewriteKeys(driver, store, isFiled, steps, report))
  await steps?.afterPass()
  await despiteOthers(driver, async () => {
    const body = encodeNote(true)
    await store.put({ ...UPGRADED_NOTE, revision: 1, open: false, body, claimedAt: 1, lifetime: NEVER })
    await store.changeState(
      (state) => (state.isUpgrading ? { isUpgrading: undefined } : undefined),
      evenIfPartlyEmptied,
    )
    if (await readNote(store, PROGRESS_NOTE)) await writeProgress(store, { keys: 0 }, 0)
  })
  report(`done, after ${keysRead(keys)}`)
}

/** Gives the number of keys that it has read. If the closed ones are filed, it reads only open and contradicted ones. */
async function rewriteKeys(
  driver: Driver,
  store: Unwatched,
  isFiled: boolean,
  steps: OwnSteps | undefined,
  report: (message: string) => void,
): Promise<number> {
  async function rewrite(row: Row, now: number): Promise<void> {
    const write = rewritten(row, now)
    const result = write && (await store.swap(write, row.revision))
    // A process of 0.1.0 has written the row since it was read.
    if (result && !result.written && result.row && needsRewrite(result.row)) await rewriteAll([result.row], result.now)
  }
  async function rewriteAll(rows: readonly Row[], now: number): Promise<void> {
    await steps?.beforeRewrite(rows)
    await Promise.all(rows.filter(needsRewrite).map((row) => despiteOthers(driver, () => rewrite(row, now))))
  }

  const keepsPlace = !isFiled && steps?.cursorsLast !== false
  let { after, keys } = (keepsPlace && (await readNote<Progress>(store, PROGRESS_NOTE))) || { keys: 0 }
  let reportedAt = Number.NEGATIVE_INFINITY
  const query = isFiled ? { open: true } : { keysOnly: true, after }
  for await (const { rows, now, next } of store.pages(query)) {
    await rewriteAll(rows, now)
    keys += rows.length
    if (next === undefined || performance.now() - reportedAt < REPORT_EVERY_MS) continue
    if (keepsPlace) await writeProgress(store, { after: next, keys }, NEVER)
    report(`${keysRead(keys)} so far`)
    reportedAt = performance.now()
  }
  if (isFiled) for await (const { rows, now } of store.pages({ lookup: CONTRADICTED })) await rewriteAll(rows, now)
  return keys
}

/** Another process that is migrating, or an old one that is saving, may hold a row's lock, or change the state first. */
async function despiteOthers<Result>(driver: Driver, work: () => Promise<Result>): Promise<Result> {
  for (const deadline = performance.now() + CONTENTION_WAIT_MS; ; await sleep(100 * Math.random())) {
    try {
      return await work()
    } catch (error) {
      const isContention = error instanceof StateRaceError || driver.isContention?.(error)
      if (!isContention || performance.now() > deadline) throw error
    }
  }
}

async function readNote<Value>(store: Unwatched, id: KeyId): Promise<Value | undefined> {
  const { row } = await store.get(id)
  return row && decodeNote<Value>(row.body)
}

/** Any process's place will do, since every key before it has been rewritten. */
function writeProgress(store: Unwatched, progress: Progress, lifetime: number): Promise<void> {
  return store.put({ ...PROGRESS_NOTE, revision: 1, open: false, body: encodeNote(progress), claimedAt: 1, lifetime })
}

function keysRead(count: number): string {
  return `${count.toLocaleString('en')} ${count === 1 ? 'key' : 'keys'} read`
}
