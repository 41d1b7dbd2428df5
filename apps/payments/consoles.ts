import { randomBytes } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import type { Logger } from 'unavez'
import { type Admin, type AdminOptions, startAdmin } from 'unavez/operator'
import { createOnly } from './credentials.js'
import type { Settings } from './settings.js'

export const tokenFile = ({ DATA_DIR }: Settings): string => join(DATA_DIR, 'console-token')

/** Starts a console for each store, on ports that follow one another. */
export async function startConsoles(
  settings: Settings,
  logger: Logger,
  stores: readonly Pick<AdminOptions, 'store' | 'watch'>[],
): Promise<{ token: string; admins: Admin[] }> {
  if (!settings.UNAVEZ_ADMIN_TOKEN) createOnly(tokenFile(settings), randomBytes(24).toString('base64url'))
  const token = settings.UNAVEZ_ADMIN_TOKEN ?? readFileSync(tokenFile(settings), 'utf8').trim()
  const admins: Admin[] = []
  for (const [index, store] of stores.entries()) {
    const port = settings.CONSOLE_PORT && settings.CONSOLE_PORT + index
    admins.push(await consoleAt(port, { ...store, token, logger, secrets: settings.UNAVEZ_SECRETS }))
  }
  return { token, admins }
}

/** With no port chosen it takes 3002, or any free one, so that several processes can start on one machine. */
function consoleAt(port: number | undefined, options: Omit<AdminOptions, 'port'>): Promise<Admin> {
  const started = startAdmin({ ...options, port: port ?? 3002 })
  return port === undefined ? started.catch(() => startAdmin({ ...options, port: 0 })) : started
}
