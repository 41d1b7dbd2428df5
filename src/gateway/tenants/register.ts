/** At start-up: makes sure that the gateway's tenant settings can find every key that its service has made. */
import { setTimeout as sleep } from 'node:timers/promises'
import type { Logger } from '../../engine/events.js'
import { shellWord } from '../../engine/shell-word.js'
import { decodeRecord } from '../../engine/storage/codec.js'
import type { Row, Store } from '../../engine/storage/store.js'
import type { Guard } from '../../http/guard.js'
import type { Settings } from '../settings.js'
import { type Naming, NamingRules, TURN_MS } from './namings.js'
import { readNote, updateNote } from './note.js'
import { specText } from './spec.js'
import { couldHaveNamed, liveKeys, type Survey, surveyStore } from './survey.js'

/** These stand for settings of version 0.1.0, of which only the kind is known, or nothing. */
const SOME_API_KEY = 'api-key:HEADER'
const SOME_SPEC = 'SPEC'

/** Throws, saying what to set, if keys that are still alive could run again under these settings. */
export async function registerNaming(settings: Settings, store: Store, guard: Guard, logger: Logger): Promise<void> {
  const rules = new NamingRules(settings)
  const survey = await surveyOnce(store, guard, logger)
  const refuseIfAlive = async (namings: readonly Naming[], advice: (naming: Naming) => string): Promise<void> => {
    const alive = await firstWithLiveKeys(namings, store, logger)
    if (alive) throw new Error(advice(alive))
  }
  const strangeAmong = (namings: readonly Naming[]): Naming[] => namings.filter((naming) => rules.isStrange(naming))
  const changedTenant = (naming: Naming): string => adviceOnChange(naming, rules.spec)

  const started = await updateNote(store, async ({ note, now }) => {
    let { namings } = note
    if (rules.ofThisService(namings).length === 0) {
      // A service that is new to the store may be an old one under a new name.
      const neighbours = namings.filter(({ namespace }) => namespace === settings.namespace)
      await refuseIfAlive(strangeAmong(neighbours), (naming) => adviceOnNeighbour(naming, settings.name))
      await guard.rememberAccountHeaders(survey.accountHeaders)
      namings = [...namings, ...specsBefore(survey, rules).map((spec) => rules.naming(spec, 0, now))]
    }
    namings = rules.declare(namings)
    const own = rules.ofThisService(namings)
    await refuseIfAlive(strangeAmong(own), changedTenant)

    // Gateways with a previous setting serve on until this one has named a caller, which shows that its own works.
    const isServed = own.some((naming) => naming.until === undefined && !rules.isStrange(naming))
    return { ...note, namings: isServed ? namings : rules.takeOver(namings, (await readNote(store)).now) }
  })

  const spent = strangeAmong(rules.ofThisService(started.note.namings))
  if (spent.length > 0) {
    // A gateway with that setting may have been running, and may have claimed its first key just now.
    const justEnded = spent.filter(({ until = 0 }) => until > started.now)
    if (justEnded.length > 0) await sleep(TURN_MS)
    await refuseIfAlive(justEnded, changedTenant)
    const texts = spent.map((naming) => JSON.stringify(naming))
    await updateNote(store, ({ note }) => ({
      ...note,
      namings: note.namings.filter((naming) => !texts.includes(JSON.stringify(naming))),
    }))
  }
}

async function surveyOnce(store: Store, guard: Guard, logger: Logger): Promise<Survey> {
  const { note } = await readNote(store)
  if (note.survey) return note.survey
  const survey = await surveyStore(store, guard, logger)
  await updateNote(store, (latest) => ({ survey, ...latest.note }))
  return survey
}

/** The tenant settings that version 0.1.0 may have made this store's keys under. */
function specsBefore(survey: Survey, rules: NamingRules): string[] {
  const fitting = rules.mentioned.filter((spec) => couldHaveNamed(spec, survey))
  const specs = [...new Set(fitting.map(specText))]
  if (survey.hasApiKeyTenants && !fitting.some(({ kind }) => kind === 'api-key')) return [...specs, SOME_API_KEY]
  return specs.length === 0 && survey.otherTenants.length > 0 ? [SOME_SPEC] : specs
}

async function firstWithLiveKeys(
  namings: readonly Naming[],
  store: Store,
  logger: Logger,
): Promise<Naming | undefined> {
  if (namings.length === 0) return undefined
  for await (const { rows } of liveKeys(store, logger, 'for the keys of another tenant setting')) {
    const alive = namings.find((naming) => rows.some((row) => mayBeUnder(naming, row)))
    if (alive) return alive
  }
  return undefined
}

function mayBeUnder({ from, until = Number.POSITIVE_INFINITY, services }: Naming, row: Row): boolean {
  if (row.claimedAt < from || row.claimedAt > until) return false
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
