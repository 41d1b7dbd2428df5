import { join } from 'node:path'
import { build } from 'esbuild'
import { expect, test } from 'vitest'
import { freePort, Process, ROOT, scratchFolder } from '../../harness/processes.js'
import { LONG } from '../support/long.js'

const PROGRAM = `
  import { openStore } from 'unavez'
  for (const url of process.argv.slice(2)) console.log(await openStore(url).catch((error) => error.message))
`

test('a bundle that is split into chunks loads the MySQL and MongoDB drivers', LONG, async () => {
  const outdir = scratchFolder()
  const stdin = { contents: PROGRAM, resolveDir: ROOT }
  const outExtension = { '.js': '.mjs' }
  await build({ stdin, outdir, outExtension, bundle: true, splitting: true, format: 'esm', platform: 'node' })

  // Only a driver that has loaded can find that nothing listens there.
  const address = `127.0.0.1:${await freePort()}/payments`
  const urls = [`mysql://app@${address}`, `mongodb://${address}?serverSelectionTimeoutMS=100`]
  const program = new Process(process.execPath, [join(outdir, 'stdin.mjs'), ...urls])
  await program.exited
  const [mysql, mongodb] = program.output.split('\n')
  const refused = expect.stringContaining('ECONNREFUSED')
  expect({ mysql, mongodb }).toEqual({ mysql: refused, mongodb: refused })
})
