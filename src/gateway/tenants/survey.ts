import type { Logger } from '../../engine/events.js'
import { isFormat1 } from '../../engine/storage/codec.js'
import { UnreadableRecordError } from '../../engine/storage/errors.js'
import { isNoteTenant } from '../../engine/storage/notes.js'
import type { Row, Store } from '../../engine/storage/store.js'
import type { Guard } from '../../http/guard.js'
import { isApiKeyTenant } from './api-key.js'
import type { TenantSpec } from './spec.js'

/** What the tenants' names in a store say of the settings that version 0.1.0 ran with. It kept no note of them. */
export interface Survey {
  readonly hasApiKeyTenants: boolean
  /** The first few other tenants, without their account headers. */
  readonly otherTenants: readonly string[]
  readonly accountHeaders: readonly string[]
}

const MOST_NAMES = 32
/** Rows come with their responses, so a page is kept small. */
const PAGE_ROWS = 100
const PROGRESS_MS = 5000

/** Every key that has not expired, a page at a time. An open key never does. */
export async function* liveKeys(
  store: Store,
  logger: Logger,
  purpose: string,
): AsyncGenerator<{ readonly rows: readonly Row[]; readonly now: number }> {
  let after: string | undefined
  let keys = 0
  let loggedAt = Number.NEGATIVE_INFINITY
  do {
    const { rows, now, next } = await store.list({ after, limit: PAGE_ROWS, keysOnly: true })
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

/** It also marks each key whose tenant is a credential, so that the credential's successor cannot run it again. */
export async function surveyStore(store: Store, guard: Guard, logger: Logger): Promise<Survey> {
  let hasApiKeyTenants = false
  const otherTenants = new Set<string>()
  const accountHeaders = new Set<string>()
  for await (const page of liveKeys(store, logger, 'for the keys of version 0.1.0')) {
    const rows = page.rows.filter(isFormat1)
    for (const { tenant } of rows) {
      const [name = '', ...parts] = tenant.split(/\|([\w.-]+)=[^|]*/)
      if (isApiKeyTenant(tenant)) hasApiKeyTenants = true
      else if (otherTenants.size < MOST_NAMES) otherTenants.add(name)
      for (const header of parts) if (header && accountHeaders.size < MOST_NAMES) accountHeaders.add(header)
    }
    const underCredentials = rows.filter(({ tenant }) => isApiKeyTenant(tenant))
    await Promise.all(underCredentials.map((row) => guard.markRotatingKey(row, page.now).catch(unlessUnreadable)))
  }
  return { hasApiKeyTenants, otherTenants: [...otherTenants], accountHeaders: [...accountHeaders] }
}

/** One damaged record must not keep the gateway from serving all the others. */
function unlessUnreadable(error: unknown): void {
  if (!(error instanceof UnreadableRecordError)) throw error
}

/** Whether version 0.1.0 could have named some of the store's tenants by this setting. */
export function couldHaveNamed(spec: TenantSpec, { hasApiKeyTenants, otherTenants }: Survey): boolean {
  switch (spec.kind) {
    case 'api-key':
      return hasApiKeyTenants
    case 'whoami':
      return false
    case 'fixed': {
      // Beside account headers, a name is stored with these marks escaped.
      const spellings = [spec.name, spec.name.replace(/[%|]/g, encodeURIComponent)]
      return otherTenants.length === MOST_NAMES || spellings.some((name) => otherTenants.includes(name))
    }
    default:
      return otherTenants.length > 0
  }
}
