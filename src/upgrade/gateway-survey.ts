/** Version 0.1.0 kept no note of a gateway's tenant setting, so it is inferred from the tenants' names in the store. */
import { namingOf } from '../engine/claiming/tenant-names.js'
import { noteTenant } from '../engine/storage/notes.js'
import type { Records } from '../engine/storage/records.js'
import type { Row } from '../engine/storage/store.js'
import { UnreadableRecordError } from '../engine/storage/store.js'
import { current } from '../model/claims.js'
import type { KeyRecord } from '../model/record.js'
import { isKeyOfFirstVersion } from './rows.js'

export interface Survey {
  readonly hasApiKeyTenants: boolean
  /** The first few other tenants, without their account headers. */
  readonly otherTenants: readonly string[]
  readonly accountHeaders: readonly string[]
}

export type LiveKeys = AsyncIterable<{ readonly rows: readonly Row[]; readonly now: number }>

/** One of a gateway's tenant settings. Only a `fixed` one has a name. */
interface Spec {
  readonly kind: string
  readonly name?: string
  readonly text: string
}

/** These stand for settings of which only the kind is known, or nothing. */
const SOME_API_KEY = 'api-key:HEADER'
export const SOME_SPEC = 'SPEC'

/** The migration leaves this note. A store without it was made by a later version, and needs no survey. */
export const UPGRADED_NOTE = { tenant: noteTenant('gateway'), key: 'upgraded' }

const MOST_NAMES = 32
/** Account headers may follow the name. */
const API_KEY_TENANT = /^key-[\w-]{22}(\||$)/

/** `mark` gets each taken key whose tenant is a credential, so that the credential's successor cannot run it again. */
export async function surveyKeys(
  records: Records,
  pages: LiveKeys,
  mark: (record: KeyRecord, naming: string) => Promise<void>,
): Promise<Survey> {
  let hasApiKeyTenants = false
  const otherTenants = new Set<string>()
  const accountHeaders = new Set<string>()

  async function survey(row: Row, now: number): Promise<void> {
    const [name = '', ...parts] = row.tenant.split(/\|([\w.-]+)=[^|]*/)
    const headers = parts.filter((part) => part !== '')
    for (const header of headers) if (accountHeaders.size < MOST_NAMES) accountHeaders.add(header)
    if (!API_KEY_TENANT.test(row.tenant)) {
      if (otherTenants.size < MOST_NAMES) otherTenants.add(name)
      return
    }
    hasApiKeyTenants = true
    const record = current({ now, record: records.decode(row) })
    const isTaken = record && (record.state !== 'released' || record.pinned)
    if (isTaken) await mark({ ...record, writtenAt: now }, namingOf(undefined, headers))
  }

  const isUpgraded = (await records.readNote(UPGRADED_NOTE)).value !== undefined
  for await (const { rows, now } of isUpgraded ? pages : []) {
    await Promise.all(rows.filter(isKeyOfFirstVersion).map((row) => survey(row, now).catch(unlessUnreadable)))
  }
  return { hasApiKeyTenants, otherTenants: [...otherTenants], accountHeaders: [...accountHeaders] }
}

/** One damaged record must not keep the gateway from serving all the others. */
function unlessUnreadable(error: unknown): void {
  if (!(error instanceof UnreadableRecordError)) throw error
}

/** The naming that the surveyed keys were made under. */
export function namingIn({ accountHeaders }: Survey): string {
  return namingOf(undefined, accountHeaders)
}

/** The settings that the surveyed keys may have been made under, given those that the gateway has been told of. */
export function specsBefore(survey: Survey, mentioned: readonly Spec[]): string[] {
  const fitting = mentioned.filter((spec) => couldHaveNamed(spec, survey))
  const specs = [...new Set(fitting.map(({ text }) => text))]
  if (survey.hasApiKeyTenants && !fitting.some(({ kind }) => kind === 'api-key')) return [...specs, SOME_API_KEY]
  return specs.length === 0 && survey.otherTenants.length > 0 ? [SOME_SPEC] : specs
}

function couldHaveNamed({ kind, name = '' }: Spec, { hasApiKeyTenants, otherTenants }: Survey): boolean {
  if (kind === 'api-key') return hasApiKeyTenants
  if (kind === 'whoami') return false
  if (kind !== 'fixed') return otherTenants.length > 0
  // Beside account headers, a name is stored with these marks escaped.
  const spellings = [name, name.replace(/[%|]/g, encodeURIComponent)]
  return otherTenants.length === MOST_NAMES || spellings.some((spelling) => otherTenants.includes(spelling))
}
