import { randomUUID } from 'node:crypto'
import { existsSync } from 'node:fs'
import { pino } from 'pino'
import { tokenFile } from './consoles.js'
import { credentialsFile } from './credentials.js'
import { type Service, startService } from './service.js'
import { readSettings, type Settings } from './settings.js'

/** No credential is printed: the command reads the key from its file, and only a terminal gets the token. */
function welcome({ url, providerUrl, consoleUrls, consoleToken }: Service, settings: Settings): string {
  const file = credentialsFile(settings)
  const secretKey = `$(node -p 'require(process.argv[1]).partners[0].secretKey' '${file.replaceAll("'", "'\\''")}')`
  const curl = `curl -i ${url}/v1/charges -H "Authorization: Bearer ${secretKey}" -H 'Idempotency-Key: ${randomUUID()}' -d '{"amount":5000,"currency":"usd"}'`
  const token = process.stdout.isTTY
    ? `#token=${consoleToken}`
    : ` (token: ${settings.UNAVEZ_ADMIN_TOKEN ? 'UNAVEZ_ADMIN_TOKEN' : tokenFile(settings)})`
  return [
    '',
    `Payments API  ${url}  (described at ${url}/docs/)`,
    `Provider      ${providerUrl}  (its book is at /calls)`,
    ...consoleUrls.map(
      (consoleUrl, index) => `${index === 0 ? 'Console      ' : 'Redis console'} ${consoleUrl}/${token}`,
    ),
    ...(existsSync(file)
      ? [`Credentials   ${file}`, '', 'Make a charge. Paste it again to see the replay:', '', curl]
      : []),
    '',
  ].join('\n')
}

try {
  const settings = readSettings(process.env)
  const log = pino({ name: 'payments', level: settings.LOG_LEVEL }, pino.destination(2))
  const stopped = new Promise((resolve) => process.on('SIGTERM', resolve).on('SIGINT', resolve))
  const service = await startService(settings, log)
  console.log(welcome(service, settings))
  await stopped
  log.info('draining')
  await service.close()
} catch (error) {
  const { code, message } = error as NodeJS.ErrnoException
  console.error(code === 'EADDRINUSE' ? `${message}. Choose other ports with PORT and PROVIDER_PORT.` : message || code)
  process.exit(1)
}
