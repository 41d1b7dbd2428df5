/** At start-up: makes sure that the gateway's tenant settings can find every key that its service has made. */
import type { Engine } from '../../engine/engine.js'
import type { Logger } from '../../engine/events.js'
import { shellWord } from '../../engine/shell-word.js'
import { decodeRecord } from '../../engine/storage/codec.js'
import { isNoteTenant } from '../../engine/storage/notes.js'
import type { Records } from '../../engine/storage/records.js'
import type { Row } from '../../engine/storage/store.js'
import {
  type LiveKeys,
  namingIn,
  SOME_SPEC,
  type Survey,
  specsBefore,
  surveyKeys,
} from '../../upgrade/gateway-survey.js'
import type { Settings } from '../settings.js'
import { finishEndings, isAmong, type Naming, NamingRules, readHistory, updateHistory } from './history.js'
import { Markers } from './markers.js'
import { specText } from './spec.js'

/** Rows come with their responses, so a page is kept small. */
const PAGE_ROWS = 100
const PROGRESS_MS = 5000

/** Keys that are still alive could run again under the gateway's settings. The message says what to set. */
export class LiveKeysError extends Error {}

export async function registerNaming(settings: Settings, engine: Engine, logger: Logger): Promise<void> {
  const { records } = engine.tools
  const rules = new NamingRules(settings)
  const isStrange = (naming: Naming): boolean => rules.isStrange(naming)
  const isGivenUp = (naming: Naming): boolean => rules.isStrange(naming) || rules.isForgotten(naming)
  const refuseIfAlive = async (
    namings: readonly Naming[],
    advice = (naming: Naming): string => adviceOnChange(naming, rules.spec),
  ): Promise<void> => {
    const alive = await firstWithLiveKeys(namings, records, logger)
    if (alive) throw new LiveKeysError(advice(alive))
  }

  const survey = await surveyOnce(engine, logger)
  /** The strange namings that had ended for good when they were found to have no live keys. */
  let searched: readonly Naming[] = []
  await updateHistory(records, async (history, now) => {
    let { namings } = history
    if (rules.ofThisService(namings).length === 0) {
      // A service that is new to the store may be an old one under a new name.
      const neighbours = namings.filter(({ namespace }) => namespace === settings.namespace)
      await refuseIfAlive(neighbours.filter(isStrange), (naming) => adviceOnNeighbour(naming, settings.name))
      if (survey.accountHeaders.length > 0) await engine.namings.add(namingIn(survey))
      const mentioned = rules.mentioned.map((spec) => ({ ...spec, text: specText(spec) }))
      namings = [...namings, ...specsBefore(survey, mentioned).map((spec) => rules.naming(spec, 0, now))]
    }
    namings = rules.declare(namings)
    const own = rules.ofThisService(namings)
    await refuseIfAlive(own.filter(isStrange))
    searched = own.filter((naming) => isStrange(naming) && hasEnded(naming))

    // Gateways with a previous setting serve on until this one has named a caller, which shows that its own works.
    const isServed = own.some((naming) => naming.until === undefined && !isGivenUp(naming))
    return { ...history, namings: isServed ? namings : rules.takeOver(namings, now) }
  })

  const { namings } = await finishEndings(records, rules)
  const spent = rules.ofThisService(namings).filter((naming) => isGivenUp(naming) && hasEnded(naming))
  if (spent.length === 0) return
  // A gateway with such a setting may have been running, and may have claimed its first key just now.
  await refuseIfAlive(spent.filter((naming) => isStrange(naming) && !isAmong(searched, naming)))
  await updateHistory(records, (history) => ({
    ...history,
    namings: history.namings.filter((naming) => !isAmong(spent, naming)),
  }))
}

async function surveyOnce(engine: Engine, logger: Logger): Promise<Survey> {
  const { records } = engine.tools
  const known = (await readHistory(records)).survey
  if (known) return known
  const markers = new Markers(engine)
  const pages = liveKeys(records, logger, 'for the keys of version 0.1.0')
  const survey = await surveyKeys(records, pages, (record, naming) => markers.markStored(record, naming))
  await updateHistory(records, (latest) => ({ survey, ...latest }))
  return survey
}

/** Every key that has not expired, a page at a time. An open key never does. */
async function* liveKeys(records: Records, logger: Logger, purpose: string): LiveKeys {
  let after: string | undefined
  let keys = 0
  let loggedAt = Number.NEGATIVE_INFINITY
  do {
    const { rows, now, next } = await records.list({ after, limit: PAGE_ROWS, keysOnly: true })
    const live = rows.filter(({ tenant, open, expiresAt }) => !isNoteTenant(tenant) && (open || expiresAt > now))
    keys += live.length
    if (keys > 0 && performance.now() - loggedAt > PROGRESS_MS) {
      logger.info({ keys }, `looking through the store ${purpose}`)
      loggedAt = performance.now()
    }
    yield { rows: live, now }
    after = next
  } while (after !== undefined)
  if (keys > 0) logger.info({ keys }, `looked through the store ${purpose}`)
}

async function firstWithLiveKeys(
  namings: readonly Naming[],
  records: Records,
  logger: Logger,
): Promise<Naming | undefined> {
  if (namings.length === 0) return undefined
  for await (const { rows } of liveKeys(records, logger, 'for the keys of another tenant setting')) {
    const alive = namings.find((naming) => rows.some((row) => mayBeUnder(naming, row)))
    if (alive) return alive
  }
  return undefined
}

function hasEnded(naming: Naming): naming is Naming & { readonly until: number } {
  return naming.until !== undefined && !naming.isEnding
}

function mayBeUnder(naming: Naming, row: Row): boolean {
  const { from, services } = naming
  if (row.claimedAt < from || (hasEnded(naming) && row.claimedAt > naming.until)) return false
  try {
    const { service } = decodeRecord(row)
    return service === '' || services.includes(service)
  } catch {
    // A record that cannot be read may be anybody's.
    return true
  }
}

function adviceOnChange({ specs: [spec = ''] }: Naming, current: string): string {
  const before = spec === SOME_SPEC ? 'another --tenant, here called SPEC' : `--tenant ${shellWord(spec)}`
  return [
    `The store has live keys that were made under ${before}. Under --tenant ${shellWord(current)} their retries would run again.`,
    `To carry them over, add --previous-tenant ${shellWord(spec)}, and keep it until they have expired.`,
    `If every tenant has the same name as before, add --same-tenants-as ${shellWord(spec)} instead.`,
    `If those keys do not matter, or are another service's, add --forget-tenant ${shellWord(spec)} instead.`,
  ].join('\n')
}

function adviceOnNeighbour({ services, specs: [spec = ''] }: Naming, name: string): string {
  const other = services.join(' or ')
  return [
    `The store has live keys of the service ${other}, made under --tenant ${shellWord(spec)}, and knows no service ${name}.`,
    `If ${name} is its new name, add --former-name ${shellWord(services[0] ?? '')} --previous-tenant ${shellWord(spec)}, or their retries would run again.`,
    `If ${name} is another service, add --namespace ${shellWord(name)}. It keeps the keys that it has made.`,
  ].join('\n')
}
