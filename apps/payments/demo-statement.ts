// The demo's last scene: the provider's statement, checked against the keys by the operator's own command.
import { execFile } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { readFileSync, writeFileSync } from 'node:fs'
import { createRequire } from 'node:module'
import { dirname, join } from 'node:path'

const MANIFEST = createRequire(import.meta.url).resolve('unavez/package.json')
const COMMAND = join(dirname(MANIFEST), JSON.parse(readFileSync(MANIFEST, 'utf8')).bin.unavez)

export async function reconcileStatement(providerUrl: string, dataDir: string): Promise<void> {
  console.log("\nThe provider's statement")
  await reconcile(providerUrl, dataDir, 0, /agrees +[1-9]/)

  console.log('\nThe provider pays one order again, by a fault of its own')
  const calls: { operationId: string; amount: number; paid: boolean }[] = await (
    await fetch(`${providerUrl}/calls`)
  ).json()
  const { operationId, amount } = calls.find(({ paid }) => paid) ?? {}
  const order = {
    operationId,
    amount,
    kind: 'payout',
    currency: 'COP',
    reference: randomUUID(),
    party: null,
    webhookUrl: '',
  }
  const headers = { 'content-type': 'application/json' }
  await (await fetch(`${providerUrl}/orders`, { method: 'POST', headers, body: JSON.stringify(order) })).text()
  await reconcile(providerUrl, dataDir, 1, /paid-twice +2 /)
}

async function reconcile(providerUrl: string, dataDir: string, expectedCode: number, expected: RegExp): Promise<void> {
  writeFileSync(join(dataDir, 'statement.csv'), await (await fetch(`${providerUrl}/statement`)).text())
  const args = ['reconcile', 'statement.csv', '--store', 'sqlite:keys.db', '--match', 'Order', '--paid', 'Status=paid']
  const [code, stdout, stderr] = await new Promise<[unknown, string, string]>((resolve) =>
    execFile(process.execPath, [COMMAND, ...args], { cwd: dataDir }, (error, ...output) =>
      resolve([error?.code ?? 0, ...output]),
    ),
  )
  console.log(`$ npx unavez ${args.join(' ')}\n${stdout.trimEnd()}`.replace(/^(?=.)/gm, '  '))
  if (code !== expectedCode || !expected.test(stdout)) throw new Error(`Expected ${expected}. ${stderr}`)
}
